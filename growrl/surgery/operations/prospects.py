"""Every way in which a network could grow, with the loss that each is expected to save."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from growrl.errors import NothingToDoError
from growrl.surgery.analysis.activity import Activity
from growrl.surgery.analysis.calling import Loss
from growrl.surgery.analysis.groups import Group
from growrl.surgery.analysis.slopes import Slope, mean_loss
from growrl.surgery.analysis.state import borrowed
from growrl.surgery.operations.deepening import deepen
from growrl.surgery.operations.growing import add_dendrites, widen
from growrl.surgery.operations.resizing import silence_units
from growrl.surgery.operations.selection import NetworkAnalysis
from growrl.surgery.transaction.edits import Change, Edit
from growrl.surgery.transaction.structure import copy_of

_DORMANT = 0.1  # as a share of the mean salience of a layer's units


class Prospect(NamedTuple):
    """One way to grow. `apply(net, max_parameters=...)` takes it."""

    name: str
    apply: Callable[..., Change]
    parameters: int
    """How many it adds."""
    gain: float
    """The expected drop of the loss."""

    @property
    def rate(self) -> float:
        return self.gain / self.parameters


def prospects(
    net: nn.Module,
    layers: Sequence[str] | None,
    batches: Sequence[Any],
    loss: Loss,
    seed: int,
    **dendrites: Any,
) -> list[Prospect]:
    """Doubling, deepening and a dendrite at each of `layers`, the highest gain per parameter first.

    New units are expected to be worth half as much as the weaker half of the present ones. A layer
    or a dendrite has no such peers. It is worth what one step on its new weights saves on other
    batches, beyond what one step on the present weights does.

    Args:
        dendrites: The arguments of `add_dendrites`, such as their kind.
    """
    analysis = NetworkAnalysis(net)

    def able(operation: str) -> Iterator[str]:
        for name, layer in analysis.layers.items():
            if (layers is None or name in layers) and not analysis.reason(operation, layer):
                yield name

    found = []
    # Layers that must widen together go by the name of the first.
    groups = {analysis.groups[analysis.layers[name]]: name for name in [*able("double")][::-1]}
    for group, worth in _worth_of_weaker_half(net, list(groups), batches, loss).items():
        doubling = partial(widen, layer=groups[group], units=group.width, seed=seed)
        added = _added(doubling(copy_of(net)))
        found.append(Prospect(f"doubling {groups[group]}", doubling, added, worth / 2))

    fitted, unseen = batches[::2], batches[1::2]
    start = mean_loss(net, unseen, loss)

    def drop(trial: nn.Module, elements: dict[str, torch.Tensor]) -> float:
        return Slope(trial, elements, fitted, loss).best_drop(unseen, start)

    trained = {name: torch.tensor(True) for name, p in net.named_parameters() if p.requires_grad}
    anyway = drop(copy_of(net), trained) if trained else 0.0
    ways = {f"a layer after {name}": partial(deepen, layers=name) for name in able("deepen")}
    for name in able("dendrites"):
        ways[f"a dendrite on {name}"] = partial(add_dendrites, layers=name, seed=seed, **dendrites)
    for name, way in ways.items():
        with suppress(NothingToDoError):  # The layer has all the dendrites that it may have.
            change = way(trial := copy_of(net))
            found.append(Prospect(name, way, _added(change), drop(trial, {**change.new}) - anyway))
    return sorted(found, key=lambda prospect: -prospect.rate)


def _added(change: Change) -> int:
    return max(change.parameters_after - change.parameters_before, 1)


def _worth_of_weaker_half(
    net: nn.Module, groups: Sequence[Group], batches: Sequence[Any], loss: Loss
) -> dict[Group, float]:
    """By how much the loss rises if no layer reads the least salient half of each group's units.

    Dormant units are left out of that half, or a layer that has lost many would seem wide enough.
    """
    activity, whole, worth = Activity(net, groups, batches, loss), mean_loss(net, batches, loss), {}
    for group in groups:
        saliences = activity.backward[group][1].abs().sum(0)
        dormant = int((saliences < _DORMANT * saliences.mean()).sum())
        weaker = saliences.argsort()[: (group.width + dormant + 1) // 2]
        with borrowed(net, weights=True), torch.no_grad():
            silence_units(Edit(net), {group: weaker})
            worth[group] = mean_loss(net, batches, loss) - whole
    return worth
