"""The steps of `growrl.distill`, and others that teach a network a policy, compiled."""

import warnings
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from growrl import surgery
from growrl.agents.fused.coverage import record
from growrl.agents.fused.effects import hooks_of
from growrl.agents.fused.errors import UncoveredError, refuse
from growrl.agents.fused.packing import PackedNetwork, as_frames
from growrl.agents.layers import NoisyLinear
from growrl.format.encoding import Array
from growrl.format.graph import Graph
from growrl.kernels import distillation
from growrl.surgery.distillation.objective import (
    AnyObjective,
    DistillConfig,
    Losses,
    Regression,
    SeveralChoices,
    rescaled,
)

_STEPS_AT_ONCE = 200  # Python, and so Ctrl-C, gets a turn between these
_NEGLIGIBLE_PROBABILITY = 1e-15


def descend(
    net: nn.Module,
    states: Tensor,
    objective: AnyObjective,
    config: DistillConfig,
    rates: list[float],
    generator: torch.Generator,
) -> Losses | None:
    """See `growrl.surgery.distillation.objective.Descent`."""
    observations, optimizer = states.cpu().numpy(), torch.optim.Adam(net.parameters())
    try:
        recording = record(net, observations.shape[1:], observations.dtype, config.batch_size)
        refuse(hooks_of(net, optimizer))
    except UncoveredError as error:
        line = f"Distillation runs in torch, since the fused learner cannot: {error.reason}."
        warnings.warn(line, stacklevel=1)
        return None
    if any(isinstance(layer, NoisyLinear) for layer in net.modules()):
        return None  # Noise is drawn in Python for each step, so compiled steps would lack it.

    def train(kernel: Callable[..., None], targets: Iterable[Tensor], option: Any) -> Losses:
        packed = PackedNetwork(recording, net, None, optimizer, config.batch_size)
        rows = torch.randint(len(states), (len(rates), config.batch_size), generator=generator)
        data = as_frames(observations), *(target.contiguous().numpy() for target in targets)
        for first in range(0, len(rates), _STEPS_AT_ONCE):
            steps = slice(first, first + _STEPS_AT_ONCE)
            kernel(packed.address, data, option, rows[steps].numpy(), np.array(rates[steps]))
        packed.store_weights()
        packed.store_moments(optimizer)
        return {p: p.square() * state["exp_avg_sq"] for p, state in optimizer.state.items()}

    if isinstance(objective, Regression):
        return train(distillation.regress, (objective.low, objective.high), objective.squash)
    policy = objective.policy.masked_fill(objective.policy < _NEGLIGIBLE_PROBABILITY, 0)
    if isinstance(objective, SeveralChoices):
        targets = policy, objective.regrets, torch.zeros(len(states))
        return train(distillation.choose, targets, (np.cumsum(objective.counts), 0.0))
    if (head := _plain_head(net, recording.graph)) is None:
        return None
    # While it learns, the head is rescaled: the gaps between its outputs are logits, and their mean
    # is the standardised value of the state. With a mask, the mean of the actions' weights cannot
    # be scaled apart from the gaps, so then both are divided by the temperature.
    mean, temperature = objective.mean, config.temperature
    unit = objective.spread if surgery.mask_of(head) is None else temperature
    stretch = objective.spread / unit
    _rescale(head, -mean / unit, 1 / unit, 1 / temperature)
    targets = policy, objective.regrets, objective.levels * stretch
    options = np.array([policy.shape[1]]), config.value_weight / stretch**2
    losses = train(distillation.choose, targets, options)
    _rescale(head, mean, unit, temperature)
    return losses


class LogitLearner:
    """Acts with a compiled copy of `net`, and trains that. Raises `UncoveredError` if it cannot."""

    def __init__(
        self, net: nn.Module, shape: tuple[int, ...], dtype: np.dtype[Any], batch_size: int
    ) -> None:
        recording = record(net, shape, dtype, batch_size)
        optimizer = torch.optim.Adam(net.parameters())
        self._packed = PackedNetwork(recording, net, None, optimizer, batch_size)
        self.logits, self.store = self._packed.outputs, self._packed.store_weights

    def learn(self, states: Array, wanted: Array, batches: Array, rate: float) -> None:
        """For each row of `batches`, step the softmax on those `states` towards `wanted`."""
        policy = wanted.astype(np.float32)
        data = as_frames(states), policy, np.zeros_like(policy), np.zeros(len(policy), np.float32)
        options = np.array([policy.shape[1]]), 0.0
        distillation.choose(
            self._packed.address, data, options, batches, np.full(len(batches), rate)
        )


def _plain_head(net: nn.Module, graph: Graph) -> nn.Module | None:
    """The layer that gives the outputs, if rescaling its weight and bias rescales those."""
    last = graph.nodes[-1]
    if last.op != "linear":
        return None
    head = net.get_submodule(last.attributes["layer"])
    trains = [parameter.requires_grad for parameter in head.parameters()]
    return head if trains == [True, True] and not surgery.dendrites_of(head) else None


def _rescale(head: nn.Module, offset: float, level: float, gaps: float) -> None:
    """Multiply the outputs' mean by `level` and their gaps by `gaps`, and add `offset`."""
    for name, parameter in head.named_parameters():
        parameter.copy_(rescaled(parameter, level, gaps) + offset * (name == "bias"))
