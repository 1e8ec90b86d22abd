"""Structured pruning: how many units go from each group, which ones, and the cut itself."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from growrl.errors import GrowrlError, NothingToDoError
from growrl.surgery.analysis.calling import Batches, Loss, draw
from growrl.surgery.analysis.groups import Group
from growrl.surgery.analysis.layers import dendrites_of
from growrl.surgery.analysis.sizes import count_parameters
from growrl.surgery.analysis.state import (
    Seed,
    autograd,
    borrowed,
)
from growrl.surgery.operations import importance
from growrl.surgery.operations.arguments import check_choice, check_count, check_loss, check_number
from growrl.surgery.operations.checked import UnsafeError, cut
from growrl.surgery.operations.dendrite_pruning import rank_dendrites, remove_dendrite
from growrl.surgery.operations.resizing import remove_units
from growrl.surgery.operations.selection import Layers, NetworkAnalysis
from growrl.surgery.transaction.edits import Change, Edit
from growrl.surgery.transaction.train_state import operate

Counts = Mapping[Group, int]
"""How many units go from each block of each group."""


def prune(
    net: nn.Module,
    ratio: float | None = None,
    *,
    target_parameters: int | None = None,
    layers: Layers = None,
    criterion: str = "magnitude",
    what: str = "units",
    batches: Batches = None,
    loss: Loss | None = None,
    seed: Seed = None,
) -> Change:
    """Remove the weakest units or dendrites, in place. The outputs keep their shape.

    Args:
        net: A wrapped network.
        ratio: The share of each layer's units, or of all dendrites, to remove. One unit always
            stays. With neither a ratio nor a target, half go.
        target_parameters: Cut down to this size; or, with a ratio, no further than to it.
        layers: Names as in `named_modules`. None is every layer that can be pruned.
        criterion: "magnitude", "activation" (needs `batches`) or "taylor" (needs `loss` too).
        what: "units" or "dendrites".
        batches: A function that gives a batch, some batches, or one. Given any, units that are
            dead on them go first, whatever the criterion.
        loss: `loss(net, batch)`.
        seed: For a `batches` function that draws from torch's global generator.
    """
    check_choice("criterion", criterion, importance.CRITERIA)
    check_choice("thing to prune", what, ("units", "dendrites"))
    check_count("target_parameters", target_parameters, optional=True)
    if ratio is not None:
        # All dendrites may go, but not all units.
        if what == "units" or ratio != 1:
            check_number("ratio", ratio, below=1)
    elif target_parameters is None:
        ratio = 0.5
    if criterion == "taylor":
        check_loss("The taylor criterion", batches, loss)
    if criterion == "activation" and batches is None:
        raise GrowrlError("The activation criterion needs batches. Pass some, or use magnitude.")

    def work(edit: Edit) -> None:
        if target_parameters is not None and count_parameters(net) <= target_parameters:
            raise NothingToDoError(
                f"The network is within {target_parameters:,} parameters already."
            )
        analysis, data = (
            NetworkAnalysis(net),
            [] if batches is None else draw(net, batches, calls=4),
        )
        edit.details = {"criterion": criterion}
        if what == "dendrites":
            hosts = analysis.select("dendrites", layers)
            _prune_dendrites(edit, analysis, hosts, ratio, target_parameters, criterion, data, loss)
        elif ratio is None:
            assert target_parameters is not None
            _prune_to_target(edit, analysis, layers, target_parameters, criterion, data, loss)
        else:
            groups = analysis.select_groups("prune", layers)
            cuts = _Cuts(net, groups, criterion, data, loss)
            counts: Counts = {g: min(int(ratio * _block(g) + 0.5), _block(g) - 1) for g in groups}
            if target_parameters is not None and cuts.size_after(counts) <= target_parameters:
                counts = cuts.fewest_for(target_parameters, counts)
            if not any(counts.values()):
                raise NothingToDoError(f"No layer is wide enough to lose a unit at ratio {ratio}.")
            _cut(edit, analysis, cuts.units(counts))
        if ratio is None and count_parameters(net) > (target_parameters or 0):
            raise GrowrlError(
                f"target_parameters is {target_parameters:,}, but pruning these layers cannot go "
                f"below {count_parameters(net):,}. Raise it, or sparsify or distill instead."
            )

    return operate(net, "prune", work, 0 if batches is None else seed)


def smallest_size(net: nn.Module, layers: Layers = None) -> int:
    """The fewest parameters that `prune` can leave: one unit a layer, and no dendrites."""
    analysis = NetworkAnalysis(net)
    groups = _groups_if_any(analysis, layers)
    with autograd(False), borrowed(net):
        for host in _hosts(analysis, layers):
            while dendrites_of(host):
                remove_dendrite(Edit(net), host, dendrites_of(host)[-1])
        return _Cuts(net, groups, "magnitude", [], None).floor()


def _block(group: Group) -> int:
    return group.width // group.blocks


class _Cuts:
    """Each group's units from weakest to strongest, and the size that any cut would leave."""

    def __init__(
        self,
        net: nn.Module,
        groups: Sequence[Group],
        criterion: str,
        data: Sequence[Any],
        loss: Any,
    ) -> None:
        self._net, self._order, self._dead = net, {}, {}
        scores = importance.CRITERIA[criterion](net, groups, data, loss) if groups else {}
        activity = importance.activation(net, groups, data, None) if data else scores
        for group in groups:
            if not scores[group].isfinite().all():
                raise GrowrlError("The network has weights or values that are not finite.")
            dead = (activity[group] == 0).view(group.blocks, -1)
            order = scores[group].view_as(dead).masked_fill(dead, -1).argsort(dim=1, stable=True)
            self._order[group] = order + torch.arange(0, group.width, _block(group))[:, None]
            self._dead[group] = int(dead.sum(1).min())
        self.deepest = {group: _block(group) - 1 for group in groups}

    def units(self, counts: Counts) -> dict[Group, Tensor]:
        return {g: self._order[g][:, :count].flatten() for g, count in counts.items() if count}

    def size_after(self, counts: Counts) -> int:
        with borrowed(self._net):
            remove_units(Edit(self._net), self.units(counts))
            return count_parameters(self._net)

    def floor(self) -> int:
        return self.size_after(self.deepest)

    def fewest_for(self, target: int, most: Counts) -> Counts:
        """Dead units first, then equal shares of each group, and no more than reach `target`."""
        steps = sorted(
            ((group, k) for group, count in most.items() for k in range(count)),
            key=lambda step: (
                (step[1] + 1 - self._dead[step[0]])
                / max(self._order[step[0]].shape[1] - self._dead[step[0]], 1)
            ),
        )

        def first(n: int) -> Counter[Group]:
            return Counter(group for group, _ in steps[:n])

        enough = bisect_left(range(len(steps)), True, key=lambda n: self._meets(first(n), target))
        counts = dict(first(enough))
        # The last step may have been a costly one, which leaves room to spare cheaper units.
        for group, count in counts.items():
            least = min(self._dead[group], count)
            counts[group] = least + bisect_left(
                range(least, count), True, key=lambda n: self._meets({**counts, group: n}, target)
            )
        return counts

    def _meets(self, counts: Counts, target: int) -> bool:
        return self.size_after(counts) <= target


def _cut(edit: Edit, analysis: NetworkAnalysis, removed: Mapping[Group, Tensor]) -> None:
    names = analysis.names_of(removed)
    try:
        cut(edit, analysis.names, analysis.paths, removed)
    except UnsafeError as error:
        raise GrowrlError(
            f"Cannot prune {', '.join(names)} like this: {error}. Name fewer layers."
        ) from error
    edit.layers += [name for name in names if name not in edit.layers]
    edit.details["removed"] = {
        name: sorted(units.tolist())
        for group, units in removed.items()
        for name in analysis.names_of([group])
    }


def _groups_if_any(analysis: NetworkAnalysis, layers: Layers) -> list[Group]:
    try:
        return analysis.select_groups("prune", layers)
    except NothingToDoError:
        return []


def _hosts(analysis: NetworkAnalysis, layers: Layers) -> list[nn.Module]:
    chosen = analysis.names if layers is None else analysis.select("prune", layers)
    return [layer for layer in chosen if not analysis.reason("dendrites", layer)]


def _prune_to_target(
    edit: Edit,
    analysis: NetworkAnalysis,
    layers: Layers,
    target: int,
    criterion: str,
    data: Sequence[Any],
    loss: Any,
) -> None:
    """Units go first. Dendrites go only as long as the target is out of reach with them."""
    net, groups = edit.net, _groups_if_any(analysis, layers)
    cuts = _Cuts(net, groups, criterion, data, loss)
    if cuts.floor() > target:
        for host, dendrite in rank_dendrites(net, _hosts(analysis, layers), criterion, data, loss):
            if cuts.floor() > target:
                _drop(edit, analysis, host, dendrite)
    if removed := cuts.units(cuts.fewest_for(target, cuts.deepest)):
        _cut(edit, analysis, removed)


def _prune_dendrites(
    edit: Edit,
    analysis: NetworkAnalysis,
    hosts: Sequence[nn.Module],
    ratio: float | None,
    target: int | None,
    criterion: str,
    data: Sequence[Any],
    loss: Any,
) -> None:
    ranked = rank_dendrites(edit.net, hosts, criterion, data, loss)
    if not ranked:
        raise NothingToDoError("These layers have no dendrites to prune.")
    count = len(ranked) if ratio is None else max(int(ratio * len(ranked) + 0.5), 1)
    for host, dendrite in ranked[:count]:
        if target is None or count_parameters(edit.net) > target:
            _drop(edit, analysis, host, dendrite)


def _drop(edit: Edit, analysis: NetworkAnalysis, host: nn.Module, dendrite: Any) -> None:
    name = analysis.names[host]
    remove_dendrite(edit, host, dendrite)
    dropped = edit.details.setdefault("dendrites", {})
    dropped[name] = dropped.get(name, 0) + 1
    edit.layers += [] if name in edit.layers else [name]
