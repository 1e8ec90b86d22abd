"""Adding dendrites and units. Neither changes what the network computes."""

from bisect import bisect_right
from collections.abc import Mapping
from functools import partial
from typing import Any, cast

import torch
from torch import nn

from growrl.errors import GrowrlError, NothingToDoError
from growrl.surgery.analysis.calling import Batches, Loss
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
from growrl.surgery.analysis.sizes import count_parameters
from growrl.surgery.analysis.state import Seed
from growrl.surgery.operations.arguments import check_choice, check_count
from growrl.surgery.operations.checked import UnsafeError, extend
from growrl.surgery.operations.placement import GrowthCandidate, cost_of, pays, rank
from growrl.surgery.operations.resizing import add_units, initial_values
from growrl.surgery.operations.selection import Layers, NetworkAnalysis
from growrl.surgery.transaction.edits import Change, Edit
from growrl.surgery.transaction.train_state import operate


def add_dendrites(
    net: nn.Module,
    layers: Layers = None,
    *,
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
        activation: "sigmoid", "tanh", "relu" or "softsign".
        max_dendrites: Layers that have this many are skipped.
        max_parameters: Layers that would take the network beyond this size are skipped.
        batches: A function that gives a batch, some batches, or one.
        loss: `loss(net, batch)`, by which candidates and layers are ranked.
        candidates: How many random dendrites to try on each layer, given a loss.
        seed: A number or generator. With None, torch's global generator is used.
    """
    check_choice("activation", activation, ACTIVATIONS)
    check_count("max_dendrites", max_dendrites, least=0, optional=True)
    check_count("max_parameters", max_parameters, optional=True)

    def work(edit: Edit) -> None:
        analysis = NetworkAnalysis(net)
        places = {
            analysis.names[layer]: partial(_add_dendrite, cast(Host, layer), activation)
            for layer in analysis.select("dendrites", layers)
            if max_dendrites is None or len(dendrites_of(layer)) < max_dendrites
        }
        if not places:
            raise NothingToDoError(f"Every layer has max_dendrites ({max_dendrites}) already.")
        offers = rank(net, places, batches, loss, candidates, edit.generator)
        taken: list[GrowthCandidate] = []
        for name, offer in offers.items():
            fits = max_parameters is None or count_parameters(net) + offer.cost <= max_parameters
            if fits and (layers is not None or pays(offer, taken)):
                places[name](edit, offer.seed)
                edit.layers.append(name)
                taken.append(offer)
        if not taken:
            raise _no_room(net, min(offer.cost for offer in offers.values()), max_parameters)
        edit.details = {"activation": activation, **_rates(offers)}

    return operate(net, "dendrites", work, seed)


def _add_dendrite(layer: Host, activation: str, edit: Edit, seed: int) -> None:
    generator, older = torch.Generator().manual_seed(seed), dendrites_of(layer)
    dendrite, mask = Dendrite(layer, len(older), activation), mask_of(layer)
    for tensor in (dendrite.weight, dendrite.bias):
        if tensor is not None:
            tensor.copy_(initial_values(tensor, layer.weight[0].numel(), generator))
    set_dendrites(layer, [*older, dendrite])
    if mask is not None:
        dendrite.weight.mul_(mask)
        set_mask(layer, dendrite, mask.clone())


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
        offers = rank(net, places, batches, loss, candidates, edit.generator)
        taken: list[GrowthCandidate] = []
        added: dict[str, int] = {}
        for name, offer in offers.items():
            if layer is None and not pays(offer, taken):
                break
            # Units that were just added may have moved this group's place in a shared reader.
            analysis = NetworkAnalysis(net) if taken else analysis
            group = analysis.groups[analysis.layers[name]]
            if count := _affordable(analysis, group, _wanted(group, units), max_parameters):
                _add_units(analysis, group, count, edit, offer.seed)
                added |= dict.fromkeys(analysis.names_of([group]), count)
                taken.append(offer)
        if not taken:
            groups = analysis.select_groups("widen", layer)
            costs = (cost_of(net, partial(_try_units, analysis, g, g.blocks)) for g in groups)
            raise _no_room(net, min(costs), max_parameters)
        edit.layers, edit.details = list(added), {"units": added, **_rates(offers)}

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


def _no_room(net: nn.Module, cheapest: int, limit: int | None) -> NothingToDoError:
    return NothingToDoError(
        f"The smallest growth needs {count_parameters(net) + cheapest:,} parameters in all, and "
        f"max_parameters is {limit:,}. Raise it, or prune first."
    )


def _rates(offers: Mapping[str, GrowthCandidate]) -> dict[str, Any]:
    rates = {name: offer.rate for name, offer in offers.items() if offer.gain is not None}
    return {"gain_per_parameter": rates} if rates else {}
