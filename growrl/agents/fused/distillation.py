"""The steps of `growrl.distill`, compiled."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from growrl import surgery
from growrl.agents.fused.coverage import record
from growrl.agents.fused.errors import UncoveredError
from growrl.agents.fused.packing import PackedNetwork, as_frames
from growrl.agents.layers import NoisyLinear
from growrl.kernels import distillation
from growrl.surgery.analysis.state import wrapping_of
from growrl.surgery.distillation.objective import DistillConfig, Losses, Objective, rescaled

_STEPS_AT_ONCE = 200  # Python, and so Ctrl-C, gets a turn between these
_NEGLIGIBLE_PROBABILITY = 1e-15


def compile_distillation(net: nn.Module) -> None:
    """From now on, distill into this wrapped network with the kernels wherever they cover it."""
    wrapping_of(net).compiled_descent = descend


def descend(
    net: nn.Module,
    states: Tensor,
    objective: Objective,
    config: DistillConfig,
    rates: list[float],
    generator: torch.Generator,
) -> Losses | None:
    """See `growrl.surgery.distillation.objective.Descent`."""
    observations = states.cpu().numpy()
    try:
        recording = record(net, observations.shape[1:], observations.dtype)
    except UncoveredError:
        return None
    last = recording.graph.nodes[-1]
    if last.op != "linear" or any(isinstance(layer, NoisyLinear) for layer in net.modules()):
        return None
    head = net.get_submodule(last.attributes["layer"])
    if surgery.dendrites_of(head):
        return None  # a head with dendrites cannot change its units and still compute the same
    if [parameter.requires_grad for parameter in head.parameters()] != [True, True]:
        return None

    # While it learns, the head gives logits about a standardised level. A mask leaves no row that
    # all actions share, so there the level is in the logits' units too.
    mean, temperature = objective.mean, config.temperature
    unit = objective.spread if surgery.mask_of(head) is None else temperature
    stretch = objective.spread / unit
    _rescale(head, -mean / unit, 1 / unit, 1 / temperature)
    optimizer = torch.optim.Adam(net.parameters())
    packed = PackedNetwork(recording, net, None, optimizer, config.batch_size)
    rows = torch.randint(len(states), (len(rates), config.batch_size), generator=generator)
    policy = objective.policy.masked_fill(objective.policy < _NEGLIGIBLE_PROBABILITY, 0)
    targets = (
        t.contiguous().numpy() for t in (policy, objective.regrets, objective.levels * stretch)
    )
    data: Any = as_frames(observations), *targets
    for first in range(0, len(rates), _STEPS_AT_ONCE):
        steps, weight = slice(first, first + _STEPS_AT_ONCE), config.value_weight / stretch**2
        distillation.train(
            packed.address, data, weight, rows[steps].numpy(), np.array(rates[steps])
        )
    packed.store_weights()
    packed.store_moments(optimizer)
    losses = {p: p.square() * state["exp_avg_sq"] for p, state in optimizer.state.items()}
    _rescale(head, mean, unit, temperature)
    return losses


def _rescale(head: nn.Module, offset: float, level: float, gaps: float) -> None:
    """Multiply the outputs' mean by `level` and their gaps by `gaps`, and add `offset`."""
    for name, parameter in head.named_parameters():
        parameter.copy_(rescaled(parameter, level, gaps) + offset * (name == "bias"))
