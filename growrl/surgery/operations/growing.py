"""Adding dendrites and units. Neither changes what the network computes."""

from bisect import bisect_right
from collections.abc import Mapping
from functools import partial
from typing import Any, cast

import torch
from torch import nn

from growrl.errors import GrowrlError, NothingToDoError
from growrl.plugins import fault, find, name_of, running
from growrl.surgery.analysis.calling import Batches, Loss, example_outputs
from growrl.surgery.analysis.dendrite_kinds import fingerprint, kind_with, new_dendrite
from growrl.surgery.analysis.groups import Group
from growrl.surgery.analysis.layers import (
    ACTIVATIONS,
    Dendrite,
    Host,
    dendrites_of,
    mask_of,
    set_dendrites,
    set_mask,
)
from growrl.surgery.analysis.paths import agree
from growrl.surgery.analysis.sizes import count_parameters
from growrl.surgery.analysis.state import Seed
from growrl.surgery.operations.arguments import check_choice, check_count
from growrl.surgery.operations.checked import UnsafeError, extend
from growrl.surgery.operations.placement import GrowthCandidate, NoRoomError, cost_of, pays, rank
from growrl.surgery.operations.resizing import add_units
from growrl.surgery.operations.selection import Layers, NetworkAnalysis
from growrl.surgery.transaction.edits import Change, Edit
from growrl.surgery.transaction.train_state import operate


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
        kind: A subclass of `Dendrite`, or its name.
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
            analysis.names[layer]: partial(_add_dendrite, built, cast(Host, layer), activation)
            for layer in analysis.select("dendrites", layers)
            if max_dendrites is None or len(dendrites_of(layer)) < max_dendrites
        }
        if not places:
            raise NothingToDoError(f"Every layer has max_dendrites ({max_dendrites}) already.")
        ranked = rank(net, places, batches, loss, candidates, edit.generator)
        taken: list[GrowthCandidate] = []
        for name, best in ranked.items():
            fits = max_parameters is None or count_parameters(net) + best.cost <= max_parameters
            if fits and (layers is not None or pays(best, taken)):
                places[name](edit, best.seed)
                edit.layers.append(name)
                taken.append(best)
        if not taken:
            cheapest = min(best.cost for best in ranked.values())
            raise NoRoomError(count_parameters(net) + cheapest, max_parameters or 0)
        edit.details = {"activation": activation, **_rates(ranked)}

    return operate(net, "dendrites", work, seed)


def dendrite_kind(kind: str | type[Dendrite]) -> type[Dendrite]:
    """The class that `kind` stands for, checked to be one that a rollback can find again."""
    found = find("dendrite", kind)
    if not (isinstance(found, type) and issubclass(found, Dendrite)):
        raise GrowrlError(f"kind must be a subclass of growrl.Dendrite, not {name_of(found)}.")
    if kind_with(fingerprint(found)) is not found:
        raise GrowrlError(f"{name_of(found)} has been defined again. Pass the newer class.")
    return found


def _add_dendrite(
    kind: type[Dendrite], layer: Host, activation: str, edit: Edit, seed: int
) -> None:
    older, before = dendrites_of(layer), example_outputs(edit.net)
    dendrite = new_dendrite(kind, layer, len(older), activation, seed)
    set_dendrites(layer, [*older, dendrite])
    if dendrite.has_drive and (mask := mask_of(layer)) is not None:
        own = mask_of(dendrite)
        dendrite.weight.mul_(mask)
        set_mask(layer, dendrite, mask.clone() if own is None else mask & own)
    with running("dendrite", kind):
        if not agree(before, example_outputs(edit.net)):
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
    check_count("units", units, optional=True)
    check_count("max_parameters", max_parameters, optional=True)

    def work(edit: Edit) -> None:
        analysis = NetworkAnalysis(net)
        places = {
            analysis.names[group.makers[0]]: partial(
                _try_units, analysis, group, _wanted(group, units)
            )
            for group in analysis.select_groups("widen", layer)
        }
        ranked = rank(net, places, batches, loss, candidates, edit.generator)
        taken: list[GrowthCandidate] = []
        added: dict[str, int] = {}
        for name, best in ranked.items():
            if layer is None and not pays(best, taken):
                break
            # Units that were just added may have moved this group's place in a shared reader.
            analysis = NetworkAnalysis(net) if taken else analysis
            group = analysis.groups[analysis.layers[name]]
            if count := _affordable(analysis, group, _wanted(group, units), max_parameters):
                _add_units(analysis, group, count, edit, best.seed)
                added |= dict.fromkeys(analysis.names_of([group]), count)
                taken.append(best)
        if not taken:
            groups = analysis.select_groups("widen", layer)
            costs = (cost_of(net, partial(_try_units, analysis, g, g.blocks)) for g in groups)
            raise NoRoomError(count_parameters(net) + min(costs), max_parameters or 0)
        edit.layers, edit.details = list(added), {"units": added, **_rates(ranked)}

    return operate(net, "widen", work, seed)


def _wanted(group: Group, units: int | None) -> int:
    count = max(group.width // 4, 1) if units is None else int(units)
    return -(-count // group.blocks) * group.blocks


def _affordable(analysis: NetworkAnalysis, group: Group, wanted: int, limit: int | None) -> int:
    """The most units, up to `wanted`, that keep the network within `limit`."""
    if limit is None:
        return wanted
    room, counts = (
        limit - count_parameters(analysis.net),
        range(group.blocks, wanted + 1, group.blocks),
    )
    fitting = bisect_right(
        counts, room, key=lambda n: cost_of(analysis.net, partial(_try_units, analysis, group, n))
    )
    return fitting * group.blocks


def _try_units(analysis: NetworkAnalysis, group: Group, count: int, edit: Edit, seed: int) -> None:
    """A candidate needs no check, unless only the check can tell where its units belong."""
    if group.width == 1:
        _add_units(analysis, group, count, edit, seed)
    else:
        add_units(edit, {group: count}, torch.Generator().manual_seed(seed))


def _add_units(analysis: NetworkAnalysis, group: Group, count: int, edit: Edit, seed: int) -> None:
    try:
        extend(edit, analysis.names, analysis.paths, {group: count}, seed)
    except UnsafeError as error:
        name = analysis.names[group.makers[0]]
        raise GrowrlError(f"Cannot widen {name!r} by {count}: {error}. Leave it out.") from error


def _rates(ranked: Mapping[str, GrowthCandidate]) -> dict[str, Any]:
    rates = {name: best.rate for name, best in ranked.items() if best.gain is not None}
    return {"gain_per_parameter": rates} if rates else {}
