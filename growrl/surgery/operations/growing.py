"""Adding dendrites and units. Neither changes what the network computes."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Annotated, Literal, cast

import torch
from pydantic import Field
from torch import Tensor, nn

from growrl.errors import GrowrlError, NothingToDoError
from growrl.options import Count
from growrl.plugins import fault, running
from growrl.surgery.analysis.calling import Batches, Loss, example_outputs
from growrl.surgery.analysis.dendrite_kinds import dendrite_kind, new_dendrite
from growrl.surgery.analysis.groups import Group
from growrl.surgery.analysis.layers import (
    Dendrite,
    Host,
    dendrites_of,
    mask_of,
    set_dendrites,
    set_mask,
)
from growrl.surgery.analysis.paths import agree
from growrl.surgery.analysis.state import Seed, borrowed, seeded
from growrl.surgery.operations.arguments import Positive, checked_arguments
from growrl.surgery.operations.checked import extend
from growrl.surgery.operations.placement import Candidates, Place, rank, take
from growrl.surgery.operations.resizing import add_units
from growrl.surgery.operations.selection import Layers, NetworkAnalysis
from growrl.surgery.transaction.edits import Change, Edit
from growrl.surgery.transaction.train_state import operate


@checked_arguments
def add_dendrites(
    net: nn.Module,
    layers: Layers = None,
    *,
    kind: str | type[Dendrite] = "additive",
    activation: Literal["sigmoid", "tanh", "relu", "softsign"] = "tanh",
    max_dendrites: Annotated[Count, Field(ge=0)] | None = None,
    max_parameters: Positive | None = None,
    batches: Batches = None,
    loss: Loss | None = None,
    candidates: Candidates = 4,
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

    def work(edit: Edit) -> None:
        analysis = NetworkAnalysis(net)
        places = {
            analysis.names[layer]: Place([layer], partial(_add_dendrite, built, layer, activation))
            for layer in analysis.select("dendrites", layers)
            if max_dendrites is None or len(dendrites_of(layer)) < max_dendrites
        }
        if not places:
            raise NothingToDoError(f"Every layer has max_dendrites ({max_dendrites}) already.")
        before = example_outputs(net)
        # A faulty kind must be found here, or its error would seem to come from the caller's loss.
        with borrowed(net):
            for place in places.values():
                place.grow(edit, 0, 1)
            _check_dendrites(net, built, before)
        edit.details["activation"] = activation
        ranked = rank(edit, places, batches, loss, candidates)
        edit.layers = list(take(edit, ranked, max_parameters, named=layers is not None))
        _check_dendrites(net, built, before)

    return operate(net, "dendrites", work, seed)


def _add_dendrite(
    kind: type[Dendrite], layer: nn.Module, activation: str, edit: Edit, seed: int, _: int
) -> None:
    older = dendrites_of(layer)
    dendrite = new_dendrite(kind, cast(Host, layer), len(older), activation, seed)
    set_dendrites(layer, [*older, dendrite])
    if not dendrite.has_drive:
        return
    with seeded(layer, seed + 1), running("dendrite", kind):
        own = dendrite.connections(dendrite.layer)
    weight = dendrite.weight
    if own is not None:
        if not torch.is_tensor(own) or (own.shape, own.dtype) != (weight.shape, torch.bool):
            raise fault("dendrite", kind, f"must connect by booleans of {list(weight.shape)}")
        # With fewer inputs the weights start larger, so that their sum varies as a dense one does.
        weight.mul_(math.sqrt(own.numel() / max(int(own.count_nonzero()), 1)))
    masks = [mask for mask in (own, mask_of(dendrite)) if mask is not None]
    # On a sparse layer a dendrite with no connections of its own has the layer's.
    if own is None and (inherited := mask_of(layer)) is not None:
        masks.append(inherited)
    if masks:
        mask = torch.stack([mask.to(weight.device) for mask in masks]).all(0)
        weight.mul_(mask)
        set_mask(layer, dendrite, mask)


def _check_dendrites(net: nn.Module, kind: type[Dendrite], before: Sequence[Tensor]) -> None:
    with running("dendrite", kind):
        if not agree(before, example_outputs(net)):
            raise fault("dendrite", kind, "gave NaN or infinity, or changed its arguments")


@checked_arguments
def widen(
    net: nn.Module,
    layer: Layers = None,
    units: Annotated[Count, Field(ge=1, le=100_000)] | None = None,
    *,
    max_parameters: Positive | None = None,
    batches: Batches = None,
    loss: Loss | None = None,
    candidates: Candidates = 4,
    seed: Seed = None,
) -> Change:
    """Add units or channels, in place, with random inputs and zero outputs. Coupled layers follow.

    Args:
        net: A wrapped network.
        layer: One name or several. None is every layer that can be widened; or, given `batches`
            and `loss`, those where it pays.
        units: How many to add to each, rounded up to a multiple of a convolution's groups. None is
            a quarter more. A layer under a LayerNorm or its like can only be doubled, and is left
            alone unless it is named.
        max_parameters: Fewer units are added where more would take the network beyond this size.
        batches: A function that gives a batch, some batches, or one.
        loss: `loss(net, batch)`, by which candidates and layers are ranked.
        candidates: How many random sets of units to try on each layer, given a loss.
        seed: A number or generator. With None, torch's global generator is used.
    """

    def work(edit: Edit) -> None:
        analysis = NetworkAnalysis(net)
        groups = {analysis.names[g.makers[0]]: g for g in analysis.select_groups("widen", layer)}

        def grow(group: Group, into: Edit, seed: int, count: int) -> None:
            # Trials have an edit of their own, and must leave the other groups' positions alone.
            add_units(group, count, into, seed, groups.values() if into is edit else ())

        places = {}
        for name, group in groups.items():
            wanted, step = units or max(group.width // 4, 1), group.blocks
            amounts = range(step, wanted + step, step)
            if group.norm:
                amounts = range(group.width, group.width + 1)
                if units not in (None, group.width):
                    raise GrowrlError(
                        f"Cannot add {units} units to {name!r}: a norm normalises across its "
                        "units, and only doubling them keeps its outputs. Leave units out."
                    )
            places[name] = Place({*group.makers, *group.sites}, partial(grow, group), amounts)
        ranked, added = rank(edit, places, batches, loss, candidates), dict[str, int]()
        named = layer is not None
        if flaw := extend(
            analysis, lambda: added.update(take(edit, ranked, max_parameters, named))
        ):
            raise GrowrlError(
                f"Cannot widen {', '.join(added or ranked)}: {flaw}. Name fewer layers."
            )
        edit.details["units"] = analysis.by_name({groups[name]: added[name] for name in added})
        edit.layers = list(edit.details["units"])

    return operate(net, "widen", work, seed)
