"""Small networks of different shapes that each fill a budget."""

import math
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import nn

from growrl import surgery
from growrl.agents.factory import SMALLEST_ATARI_SIDE, build_network
from growrl.agents.shapes import widest
from growrl.compression.budgets import Budget, Scales, most_parameters
from growrl.compression.settings import LIMITS
from growrl.errors import SettingError

_DENDRITES = 3
_UNITS_PER_CHANNEL = 8  # of those that the hidden layer reads
_CONV_SHARE = 0.2  # of the parameters, where a bottleneck lets the convolution be wide
_CONV_MACS = 0.8  # the most that the first convolution gets of a budget of multiply-adds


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
    name, first = first_layer(net)
    generator = torch.Generator().manual_seed(seed)
    for _ in range(shape.dendrites):
        surgery.add_dendrites(net, [name], activation="softsign", seed=generator)
    for dendrite in surgery.dendrites_of(first):
        # There is no function to preserve yet, and a closed gate passes no gradient.
        nn.init.normal_(dendrite.gate, std=0.5, generator=generator)
    return net


def first_layer(net: nn.Module) -> tuple[str, nn.Module]:
    return next((n, m) for n, m in net.named_modules() if isinstance(m, nn.Conv2d | nn.Linear))


def is_grid(observation: tuple[int, ...]) -> bool:
    """Whether it is an image of (height, width, planes), as on MinAtar."""
    return len(observation) == 3 and min(observation[:2]) >= 3 and observation[2] <= observation[0]


def is_screens(observation: tuple[int, ...]) -> bool:
    """Whether it is a stack of (frames, height, width), as on Atari."""
    return len(observation) == 3 and min(observation[1:]) >= SMALLEST_ATARI_SIDE > observation[0]


def shapes_within(
    budget: Budget, scales: Scales, example: torch.Tensor, actions: int
) -> list[Shape]:
    """Plain, bottleneck and dendrite shapes, each as wide as `budget` allows."""

    def build(pattern: str, dendrites: int, units: int) -> nn.Module:
        return build_student(Shape(pattern.format(units), dendrites), example, actions, 0)

    def too_large(pattern: str, dendrites: int, units: int) -> bool:
        return not scales.fits(build(pattern, dendrites, units), budget)

    families = dict.fromkeys(_families(budget, tuple(example.shape[1:])))
    found = [
        Shape(pattern.format(units), dendrites)
        for pattern, dendrites in families
        if (units := widest(partial(too_large, pattern, dendrites), 0))
    ]
    if found:
        return found
    smallest = smallest_student(example)
    for key, limit in budget.items():
        if (least := scales.measure(build_student(smallest, example, actions, 0), key)) > limit:
            cause = f"the smallest student for this environment has {least:,} {LIMITS[key]}."
            raise SettingError(f"target_{key}", cause, "Allow at least that.")
    return [smallest]


def smallest_student(example: torch.Tensor) -> Shape:
    pattern, _ = next(_families({"parameters": 1}, tuple(example.shape[1:])))
    return Shape(pattern.format(1))


def _families(budget: Budget, observation: tuple[int, ...]) -> Iterator[tuple[str, int]]:
    """Names with a gap for the hidden width, and their dendrites. The first is the plainest."""
    parameters, macs = most_parameters(budget), budget.get("macs", math.inf)
    if not is_grid(observation) and not is_screens(observation):
        yield from (("mlp:{0}", 0), ("mlp:{0}x{0}", 0), ("mlp:{0}", 1), ("mlp:{0}x{0}", 1))
    elif is_screens(observation):
        # A channel of the first convolution reads each pixel four times.
        most = min(math.sqrt(parameters) / 12, macs / 2 / 4 / math.prod(observation))
        for share in (0.65, 1):
            first, later = (max(1, round(share * most * factor)) for factor in (1, 4 / 3))
            yield f"pixels:{first}-{later}-{later}x{{0}}", 0
    else:
        height, width, planes = observation
        places = (height - 2) * (width - 2)
        most = max(1, _CONV_MACS * macs / places / (9 * planes))  # channels
        narrow = math.sqrt(parameters * (1 - _CONV_SHARE) / places / _UNITS_PER_CHANNEL)
        narrow = max(1, round(min(narrow, most / 2)))
        wide = max(2, round(min(parameters * _CONV_SHARE / (9 * planes + 1 + narrow), most)))
        yield f"conv:{narrow}x{{0}}", 0
        yield f"conv:{2 * narrow}x{{0}}", 0
        for channels in sorted({narrow, narrow + 1, 2 * narrow}):
            if channels < wide:
                yield f"conv:{wide}-{channels}x{{0}}", 0
        yield f"conv:{narrow}x{{0}}", _DENDRITES
