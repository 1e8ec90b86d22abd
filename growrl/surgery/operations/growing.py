"""Adding dendrites and units. Neither changes what the network computes."""

import math
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn

from growrl.errors import GrowrlError, NothingToDoError
from growrl.plugins import fault, running
from growrl.surgery.analysis import layers as hosts
from growrl.surgery.analysis.calling import Batches, Loss, example_outputs
from growrl.surgery.analysis.dendrite_kinds import dendrite_kind, new_dendrite
from growrl.surgery.analysis.groups import Group
from growrl.surgery.analysis.layers import ACTIVATIONS, Dendrite, Host, dendrites_of
from growrl.surgery.analysis.paths import agree
from growrl.surgery.analysis.sizes import count_parameters
from growrl.surgery.analysis.state import Seed, borrowed, seeded
from growrl.surgery.operations.arguments import check_choice, check_count
from growrl.surgery.operations.checked import extend
from growrl.surgery.operations.placement import GrowthCandidate, NoRoomError, Place, pays, rank
from growrl.surgery.operations.resizing import add_units
from growrl.surgery.operations.selection import Layers, NetworkAnalysis
from growrl.surgery.transaction.edits import Change, Edit
from growrl.surgery.transaction.train_state import operate

_MOST_UNITS = 100_000


def add_dendrites(
    net: nn.Module,
    layers: Layers = None,
    *,
    kind: str | type[Dendrite] = "additive",
    activation: str = "tanh",
    max_dendrites: int | None = None,
    max_parameters: int | None = None,
    batches: Batches = None,
    loss: Loss | None = None,
    candidates: int = 4,
    seed: Seed = None,
) -> Change:
    """Add one dendrite to each chosen layer, in place. The outputs stay the same, bit for bit.

    Args:
        net: A wrapped network.
        layers: Names as in `named_modules`. None is every layer that can have dendrites; or, given
            `batches` and `loss`, those where they pay.
        kind: "additive", "sparse", "gating", or a subclass of `Dendrite` or its name.
        activation: "sigmoid", "tanh", "relu" or "softsign".
        max_dendrites: Layers that have this many are skipped.
        max_parameters: Layers that would take the network beyond this size are skipped.
        batches: A function that gives a batch, some batches, or one.
        loss: `loss(net, batch)`, by which candidates and layers are ranked.
        candidates: How many random dendrites to try on each layer, given a loss.
        seed: A number or generator. With None, torch's global generator is used.
    """
    built = dendrite_kind(kind)
    check_choice("activation", activation, ACTIVATIONS)
    check_count("max_dendrites", max_dendrites, least=0, optional=True)
    check_count("max_parameters", max_parameters, optional=True)

    def work(edit: Edit) -> None:
        analysis = NetworkAnalysis(net)
        places = {
            analysis.names[layer]: Place([layer], partial(_add_dendrite, built, layer, activation))
            for layer in analysis.select("dendrites", layers)
            if max_dendrites is None or len(dendrites_of(layer)) < max_dendrites
        }
        if not places:
            raise NothingToDoError(f"Every layer has max_dendrites ({max_dendrites}) already.")
        size, before = count_parameters(net), example_outputs(net)
        with borrowed(net):  # Before the caller's loss can be blamed for a faulty kind.
            for place in places.values():
                place.grow(edit, 0)
            _check_dendrites(net, built, before)
        ranked = rank(net, places, batches, loss, candidates, edit.generator)
        taken: list[GrowthCandidate] = []
        for name, best in ranked.items():
            fits = max_parameters is None or size + best.cost <= max_parameters
            if fits and (layers is not None or pays(best, taken)):
                places[name].grow(edit, best.seed)
                edit.layers.append(name)
                taken.append(best)
                size += best.cost
        if not taken:
            raise NoRoomError(size + min(b.cost for b in ranked.values()), max_parameters or 0)
        _check_dendrites(net, built, before)
        edit.details = {"activation": activation, **_rates(ranked)}

    return operate(net, "dendrites", work, seed)


def _add_dendrite(
    kind: type[Dendrite], layer: nn.Module, activation: str, edit: Edit, seed: int
) -> None:
    older = dendrites_of(layer)
    dendrite = new_dendrite(kind, cast(Host, layer), len(older), activation, seed)
    hosts.set_dendrites(layer, [*older, dendrite])
    if not dendrite.has_drive:
        return
    with seeded(layer, seed + 1), running("dendrite", kind):
        own = dendrite.connections(dendrite.layer)
    weight = dendrite.weight
    if own is not None:
        if not torch.is_tensor(own) or (own.shape, own.dtype) != (weight.shape, torch.bool):
            raise fault("dendrite", kind, f"must connect by booleans of {list(weight.shape)}")
        # Fewer inputs each start larger, so that the drive varies as much as a dense one's.
        weight.mul_(math.sqrt(own.numel() / max(int(own.count_nonzero()), 1)))
    masks = [mask for mask in (own, hosts.mask_of(dendrite)) if mask is not None]
    # On a sparse layer a dendrite with no connections of its own has the layer's.
    if own is None and (inherited := hosts.mask_of(layer)) is not None:
        masks.append(inherited)
    if masks:
        mask = torch.stack([mask.to(weight.device) for mask in masks]).all(0)
        weight.mul_(mask)
        hosts.set_mask(layer, dendrite, mask)


def _check_dendrites(net: nn.Module, kind: type[Dendrite], before: Sequence[Tensor]) -> None:
    with running("dendrite", kind):
        if not agree(before, example_outputs(net)):
            raise fault("dendrite", kind, "gave NaN or infinity, or changed its arguments")


def widen(
    net: nn.Module,
    layer: Layers = None,
    units: int | None = None,
    *,
    max_parameters: int | None = None,
    batches: Batches = None,
    loss: Loss | None = None,
    candidates: int = 4,
    seed: Seed = None,
) -> Change:
    """Add units or channels, in place, with random inputs and zero outputs. Coupled layers follow.

    Args:
        net: A wrapped network.
        layer: One name or several. None is every layer that can be widened; or, given `batches`
            and `loss`, those where it pays.
        units: How many to add to each, rounded up to a multiple of a convolution's groups. None is
            a quarter more.
        max_parameters: Fewer units are added where more would take the network beyond this size.
        batches: A function that gives a batch, some batches, or one.
        loss: `loss(net, batch)`, by which candidates and layers are ranked.
        candidates: How many random sets of units to try on each layer, given a loss.
        seed: A number or generator. With None, torch's global generator is used.
    """
    check_count("units", units, most=_MOST_UNITS, optional=True)
    check_count("max_parameters", max_parameters, optional=True)

    def work(edit: Edit) -> None:
        analysis = NetworkAnalysis(net)
        groups = {analysis.names[g.makers[0]]: g for g in analysis.select_groups("widen", layer)}
        places = {name: _widening(g, _wanted(g, units)) for name, g in groups.items()}
        ranked = rank(net, places, batches, loss, candidates, edit.generator)
        taken: list[GrowthCandidate] = []
        added: dict[Group, int] = {}

        def grow() -> None:
            room = (max_parameters or math.inf) - count_parameters(net)
            for name, best in ranked.items():
                group = groups[name]
                count, cost = _affordable(group, _wanted(group, units), room)
                if count and (layer is not None or pays(best, taken)):
                    add_units(group, count, edit, best.seed, groups.values())
                    added[group], room = count, room - cost
                    taken.append(best)

        flaw, counts = extend(analysis, grow), analysis.by_name(added)
        if flaw:
            raise GrowrlError(f"Cannot widen {', '.join(counts)}: {flaw}. Name fewer layers.")
        if not taken:
            costs = (_widening(g, g.blocks).cost() for g in groups.values())
            raise NoRoomError(count_parameters(net) + min(costs), max_parameters or 0)
        edit.layers, edit.details = list(counts), {"units": counts, **_rates(ranked)}

    return operate(net, "widen", work, seed)


def _wanted(group: Group, units: int | None) -> int:
    count = max(group.width // 4, 1) if units is None else int(units)
    return -(-count // group.blocks) * group.blocks


def _widening(group: Group, count: int) -> Place:
    return Place({*group.makers, *group.sites}, partial(add_units, group, count))


def _affordable(group: Group, wanted: int, room: float) -> tuple[int, int]:
    """The most units, up to `wanted`, that add no more parameters than `room`; and their cost."""
    if room == math.inf:
        return wanted, 0
    counts = range(group.blocks, wanted + 1, group.blocks)
    count = group.blocks * bisect_right(counts, room, key=lambda n: _widening(group, n).cost())
    return count, _widening(group, count).cost()


def _rates(ranked: Mapping[str, GrowthCandidate]) -> dict[str, Any]:
    rates = {name: best.rate for name, best in ranked.items() if best.gain is not None}
    return {"gain_per_parameter": rates} if rates else {}
