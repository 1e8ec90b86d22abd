"""The steps of `growrl.distill`, compiled."""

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
from growrl.surgery.distillation.objective import DistillConfig, Objective, rescaled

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
    generator: torch.Generator,
) -> bool:
    """See `growrl.surgery.distillation.objective.Descent`."""
    observations = states.cpu().numpy()
    try:
        recording = record(net, observations.shape[1:], observations.dtype)
    except UncoveredError:
        return False
    last = recording.graph.nodes[-1]
    if last.op != "linear" or any(isinstance(layer, NoisyLinear) for layer in net.modules()):
        return False
    head = net.get_submodule(last.attributes["layer"])
    if surgery.dendrites_of(head) or surgery.mask_of(head) is not None:
        return False  # only a plain head can change its units and still compute the same
    if [parameter.requires_grad for parameter in head.parameters()] != [True, True]:
        return False

    # While it learns, the head gives logits about a standardised level.
    mean, spread = objective.mean, objective.spread
    _rescale(head, -mean / spread, 1 / spread, 1 / config.temperature)
    packed = PackedNetwork(
        recording, net, None, torch.optim.Adam(net.parameters()), config.batch_size
    )
    rows = torch.randint(len(states), (config.steps, config.batch_size), generator=generator)
    policy = objective.policy.masked_fill(objective.policy < _NEGLIGIBLE_PROBABILITY, 0)
    frames, rates = as_frames(observations), np.array(config.rates())
    data = frames, policy.contiguous().numpy(), objective.levels.numpy()
    for first in range(0, config.steps, _STEPS_AT_ONCE):
        steps, weight = slice(first, first + _STEPS_AT_ONCE), float(config.value_weight)
        distillation.train(packed.address, data, weight, rows[steps].numpy(), rates[steps])
    packed.store_weights()
    _rescale(head, mean, spread, config.temperature)
    return True


def _rescale(head: nn.Module, offset: float, level: float, gaps: float) -> None:
    """Multiply the outputs' mean by `level` and their gaps by `gaps`, and add `offset`."""
    for name, parameter in head.named_parameters():
        parameter.copy_(rescaled(parameter, level, gaps) + offset * (name == "bias"))
