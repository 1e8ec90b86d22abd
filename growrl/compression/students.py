"""The networks that students start from: shells, many times the budget, which are then thinned."""

import math

import torch
from torch import nn

from growrl import surgery
from growrl.agents.factory import SMALLEST_ATARI_SIDE, build_network
from growrl.agents.shapes import grid_shell

_SURPLUS = 8  # the size of a shell for numbers, in budgets


def build_student(name: str, example: torch.Tensor, actions: int, seed: int) -> nn.Module:
    """A fresh, wrapped network for batches like `example`."""
    return surgery.wrap(build_network(name, tuple(example.shape[1:]), actions, seed), example)


def is_grid(observation: tuple[int, ...]) -> bool:
    """Whether it is an image of (height, width, planes), as on MinAtar."""
    return len(observation) == 3 and min(observation[:2]) >= 3 and observation[2] <= observation[0]


def is_screens(observation: tuple[int, ...]) -> bool:
    """Whether it is a stack of (frames, height, width), as on Atari."""
    return len(observation) == 3 and min(observation[1:]) >= SMALLEST_ATARI_SIDE > observation[0]


def shells_for(weights: int, observation: tuple[int, ...], actions: int) -> list[str]:
    """The networks from which to thin two students of about `weights`."""
    if is_screens(observation):
        width = max(2, round(math.sqrt(weights) / 4))
        return 2 * [f"pixels:{width}-{width}-{width}x{2 * width}"]
    if is_grid(observation):
        places = (observation[0] - 2) * (observation[1] - 2)
        return 2 * [grid_shell(weights, places)]
    size, outer = _SURPLUS * weights, math.prod(observation) + actions
    deep = max(2, round(math.sqrt(size + outer**2 / 4) - outer / 2))
    return [f"mlp:{max(2, size // outer // 2)}", f"mlp:{deep}x{deep}"]


def smallest_student(observation: tuple[int, ...]) -> str:
    if is_screens(observation):
        return "pixels:1-1-1x1"
    return "conv:1x1" if is_grid(observation) else "mlp:1"
