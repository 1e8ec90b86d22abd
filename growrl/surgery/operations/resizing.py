"""Removing and adding the units of groups, in every tensor that has a slice for them."""

from collections.abc import Iterable, Iterator, Mapping
from functools import partial

import torch
from torch import Tensor, nn

from growrl.surgery.analysis.groups import Group, known_layout
from growrl.surgery.analysis.layers import (
    MASK,
    Host,
    dendrites_of,
    groups_of,
    is_stock,
    mask_of,
    stages_of,
    weight_of,
)
from growrl.surgery.analysis.layouts import Layout, is_registered, own_tensors
from growrl.surgery.analysis.positions import Site, along
from growrl.surgery.transaction.edits import Edit

_NEUTRAL = {"weight": 1.0, "bias": 0.0, "running_mean": 0.0, "running_var": 1.0}

Slot = tuple[nn.Module, str, int]
"""A tensor, by module and attribute, and its axis that runs over units or inputs."""


def dropped_positions(removed: Mapping[Group, Tensor]) -> dict[nn.Module, tuple[Tensor, int]]:
    """For each layer that the groups reach: True at its inputs that go, and their axis."""
    dropped: dict[nn.Module, tuple[Tensor, int]] = {}
    for group, units in removed.items():
        for layer, site in group.sites.items():
            earlier = dropped[layer][0] if layer in dropped else False
            dropped[layer] = (torch.isin(site.units, units) | earlier, site.axis)
    return dropped


def remove_units(edit: Edit, removed: Mapping[Group, Tensor]) -> None:
    """Take the units with the given numbers out of each group."""
    outputs = {
        maker: (~torch.isin(torch.arange(group.width), units)).nonzero()[:, 0]
        for group, units in removed.items()
        for maker in group.makers
    }
    inputs = {
        layer: ((~gone).nonzero()[:, 0], axis)
        for layer, (gone, axis) in dropped_positions(removed).items()
    }
    _resize(edit, outputs, inputs, None)


def add_units(
    edit: Edit, added: Mapping[Group, int], generator: torch.Generator, *, interleaved: bool = False
) -> None:
    """Give each group that many new units, with random inputs and zero outputs.

    A single unit does not show whether a flatten keeps units apart or interleaves them, so the
    caller has to say.
    """
    outputs: dict[nn.Module, Tensor] = {}
    gaps: dict[nn.Module, tuple[Tensor, int]] = {}
    for group, count in added.items():
        own = _gaps(Site(torch.arange(group.width), 0), group, count, False)
        outputs |= dict.fromkeys(group.makers, _index_with(own))
        for layer, site in group.sites.items():
            earlier = gaps[layer][0] if layer in gaps else 0
            here = _gaps(site, group, count, interleaved and group.width == 1)
            gaps[layer] = (here + earlier, site.axis)
    inputs = {layer: (_index_with(here), axis) for layer, (here, axis) in gaps.items()}
    _resize(edit, outputs, inputs, generator)


def _gaps(site: Site, group: Group, count: int, interleaved: bool) -> Tensor:
    """How many new positions follow each old one: new units come after the last of their block."""
    block, each = group.width // group.blocks, count // group.blocks
    units, lengths = site.units, torch.ones_like(site.units)
    if not interleaved:
        units, lengths = site.units.unique_consecutive(return_counts=True)
    gaps = torch.zeros_like(site.units)
    gaps[lengths.cumsum(0) - 1] = ((units >= 0) & (units % block == block - 1)) * lengths * each
    return gaps


def _index_with(gaps: Tensor) -> Tensor:
    """The old position at each new one, or -1."""
    old = torch.arange(len(gaps))
    index = torch.full((len(gaps) + int(gaps.sum()),), -1)
    index[old + gaps.cumsum(0) - gaps] = old
    return index


def _resize(
    edit: Edit,
    outputs: Mapping[nn.Module, Tensor],
    inputs: Mapping[nn.Module, tuple[Tensor, int]],
    generator: torch.Generator | None,
) -> None:
    layouts = {layer: known_layout(layer) for layer in (*outputs, *inputs)}
    sides = {layer: (index, layouts[layer].axis) for layer, index in outputs.items()}
    sides |= {layer: side for layer, side in inputs.items() if not layouts[layer].inputs}
    for layer, (index, axis) in sides.items():
        slots = list(output_slots(layer, layouts[layer], axis))
        for module, key, dim in slots:
            edit.rearrange(module, key, partial(_take, dim=dim, index=index))
        _set_sizes(layer, layouts[layer].output_sizes, len(index), axis)
        if generator is not None:
            for module, key, dim in slots:
                start_units(edit, layer, (module, key, dim), index < 0, generator)
    for layer, (index, axis) in inputs.items():
        if layouts[layer].inputs:
            for module, key, dim in input_slots(layer, layouts[layer]):
                step = partial(_take_inputs, dim=dim, index=index, groups=groups_of(layer))
                tensor = edit.rearrange(module, key, step)
                if key == MASK:
                    tensor |= at_inputs(layer, index < 0, dim, tensor)
            _set_sizes(layer, layouts[layer].input_sizes, len(index), axis)


def output_slots(layer: nn.Module, layout: Layout, axis: int) -> Iterator[Slot]:
    """The tensors with one slice per unit. `axis` tells which axis of a LayerNorm holds them."""
    shift = axis - layout.axis
    yield from _present(layer, [(key, dim + shift) for key, dim in layout.outputs.items()])
    for dendrite in dendrites_of(layer):
        yield from _present(dendrite, dendrite.unit_axes)


def input_slots(layer: nn.Module, layout: Layout) -> Iterator[Slot]:
    """The tensors with one slice per input."""
    yield from _present(layer, layout.inputs.items())
    for dendrite in dendrites_of(layer):
        yield from _present(dendrite, dendrite.input_axes)


def _present(module: nn.Module, axes: Iterable[tuple[str, int]]) -> Iterator[Slot]:
    for name, dim in axes:
        path, _, key = name.rpartition(".")
        if key in own_tensors(owner := module.get_submodule(path)):
            yield owner, key, dim
        if key == "weight" and mask_of(owner) is not None:
            yield owner, MASK, dim


def at_inputs(layer: nn.Module, positions: Tensor, dim: int, like: Tensor) -> Tensor:
    """A flag for each of the layer's inputs, shaped to broadcast over its weight `like`."""
    groups = groups_of(layer)
    if groups == 1:
        return along(positions, dim, like)
    rows = positions.to(like.device).view(groups, -1).repeat_interleave(len(like) // groups, 0)
    return rows.view(*rows.shape, *[1] * (like.ndim - 2))


def _take(tensor: Tensor, dim: int, index: Tensor) -> Tensor:
    taken = tensor.index_select(dim, index.clamp(min=0).to(tensor.device))
    return taken.masked_fill_(along(index < 0, dim, taken), 0)


def _take_inputs(tensor: Tensor, dim: int, index: Tensor, groups: int) -> Tensor:
    """Each group of a convolution's rows sees only its own share of the inputs."""
    if groups == 1:
        return _take(tensor, dim, index)
    share, parts = tensor.shape[dim], []
    for number, (rows, own) in enumerate(
        zip(tensor.chunk(groups), index.view(groups, -1), strict=True)
    ):
        if (own[own >= 0] // share != number).any():
            raise ValueError("the groups of a convolution would differ in size")
        parts.append(_take(rows, dim, own - number * share))
    return torch.cat(parts)


def _set_sizes(layer: nn.Module, attributes: tuple[str, ...], size: int, axis: int) -> None:
    for attribute in attributes:
        old = getattr(layer, attribute)
        if isinstance(old, tuple | list):
            shape = list(old)
            shape[axis] = size
            setattr(layer, attribute, tuple(shape))
        else:
            setattr(layer, attribute, size)


def start_units(
    edit: Edit, layer: nn.Module, slot: Slot, fresh: Tensor, generator: torch.Generator
) -> None:
    """Give the `fresh` units' slices of one tensor of `layer` the values of a new layer."""
    module, key, dim = slot
    tensor: Tensor = getattr(module, key)
    is_plain = module is layer and is_stock(layer) and not is_registered(layer)
    values: Tensor | float
    if key == MASK:
        values = True
    elif key in ("gate", "links") and module is not layer:
        values = 0.0
    elif key in ("weight", "bias") and (module in stages_of(layer)[1:] or is_plain):
        # Uniform within 1 / sqrt(fan_in), as torch starts a Linear or convolution.
        bound = weight_of(module)[0].numel() ** -0.5
        values = torch.empty(tensor.shape).uniform_(-bound, bound, generator=generator).to(tensor)
    elif key in _NEUTRAL and not (is_registered(layer) or isinstance(layer, Host | nn.PReLU)):
        values = _NEUTRAL[key]
    else:
        # Nothing is known of how this layer starts, so the new values are drawn from its old ones.
        pool = tensor.detach().movedim(dim, 0)[~fresh.to(tensor.device)].flatten()
        pool = pool if len(pool) else tensor.detach().flatten()
        values = pool[torch.randint(len(pool), tensor.shape, generator=generator).to(pool.device)]
    edit.overwrite(tensor, along(fresh, dim, tensor), values)
