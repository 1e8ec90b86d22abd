"""Small networks of different shapes that each fill a parameter budget."""

import math
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import nn

from growrl import surgery
from growrl.agents.factory import build_network
from growrl.agents.shapes import widest
from growrl.errors import SettingError

_DENDRITES = 3
_UNITS_PER_CHANNEL = 8  # of those that the hidden layer reads
_CONV_SHARE = 0.2  # of the budget, where a bottleneck lets the convolution be wide


class Shape(NamedTuple):
    """A network's name, and the dendrites on its first layer."""

    network: str
    dendrites: int = 0

    def __str__(self) -> str:
        return self.network + (f" + {self.dendrites} dendrites" if self.dendrites else "")


def build_student(shape: Shape, example: torch.Tensor, actions: int, seed: int) -> nn.Module:
    """A fresh, wrapped network for batches like `example`."""
    net = surgery.wrap(
        build_network(shape.network, tuple(example.shape[1:]), actions, seed), example
    )
    name, first = next(
        (n, m) for n, m in net.named_modules() if isinstance(m, nn.Conv2d | nn.Linear)
    )
    generator = torch.Generator().manual_seed(seed)
    for _ in range(shape.dendrites):
        surgery.add_dendrites(net, [name], activation="softsign", seed=generator)
    for dendrite in surgery.dendrites_of(first):
        # There is no function to preserve yet, and a closed gate passes no gradient.
        nn.init.normal_(dendrite.gate, std=0.5, generator=generator)
    return net


def shapes_within(budget: int, example: torch.Tensor, actions: int) -> list[Shape]:
    """Plain, bottleneck and dendrite shapes, each as wide as `budget` allows."""

    def size(pattern: str, dendrites: int, units: int) -> int:
        shape = Shape(pattern.format(units), dendrites)
        return surgery.count_parameters(build_student(shape, example, actions, 0))

    families = dict.fromkeys(_families(budget, tuple(example.shape[1:])))
    found = [
        Shape(pattern.format(units), dendrites)
        for pattern, dendrites in families
        if (units := widest(partial(size, pattern, dendrites), budget))
    ]
    if not found:
        smallest = min(size(*family, 1) for family in families)
        cause = f"the smallest student for this environment has {smallest:,} parameters."
        raise SettingError("target_parameters", cause, "Allow at least that.")
    return found


def _families(budget: int, observation: tuple[int, ...]) -> Iterator[tuple[str, int]]:
    """Names with a gap for the hidden width, and their dendrites."""
    if len(observation) != 3 or min(observation[:2]) < 3:
        yield from (("mlp:{0}", 0), ("mlp:{0}x{0}", 0), ("mlp:{0}", 1), ("mlp:{0}x{0}", 1))
    elif observation[2] > observation[0]:  # stacked screens, planes first
        for share in (0.5, 1):
            wide = max(1, round(share * math.sqrt(budget) / 25))
            yield f"atari:{wide}-{wide}-{wide}x{{0}}", 0
    else:
        height, width, planes = observation
        places = (height - 2) * (width - 2)
        narrow = max(1, round(math.sqrt(budget * (1 - _CONV_SHARE) / places / _UNITS_PER_CHANNEL)))
        wide = max(2, round(budget * _CONV_SHARE / (9 * planes + 1 + narrow)))
        yield f"conv:{narrow}x{{0}}", 0
        yield f"conv:{2 * narrow}x{{0}}", 0
        for channels in sorted({narrow, narrow + 1, 2 * narrow}):
            yield f"conv:{wide}-{channels}x{{0}}", 0
        yield f"conv:{narrow}x{{0}}", _DENDRITES
