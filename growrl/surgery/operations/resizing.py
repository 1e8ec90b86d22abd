"""Removing, adding and restarting units, in every tensor that has a slice for them."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from growrl.surgery.analysis.groups import Group, known_layout, makes_units
from growrl.surgery.analysis.layers import MASK, Host, dendrites_of, groups_of, is_stock, mask_of
from growrl.surgery.analysis.layouts import is_registered, own_tensors
from growrl.surgery.analysis.positions import Site, along
from growrl.surgery.transaction.edits import Edit

_NEUTRAL = {"weight": 1.0, "bias": 0.0, "running_mean": 0.0, "running_var": 1.0}

TensorAxis = tuple[nn.Module, str, int]
"""A tensor, by module and attribute, and its axis that runs over units or inputs."""


class Side(NamedTuple):
    """The inputs of a layer that `reads` units, or the outputs of one that makes or passes them."""

    layer: nn.Module
    axis: int
    reads: bool

    def tensor_axes(self) -> Iterator[TensorAxis]:
        """The tensors with one slice for each position of this side."""
        layout = known_layout(self.layer)
        shift = self.axis - layout.axis  # A LayerNorm may hold the units on any of its axes.
        axes = layout.inputs if self.reads else layout.outputs
        yield from _present(self.layer, [(key, dim + shift) for key, dim in axes.items()])
        for dendrite in dendrites_of(self.layer):
            yield from _present(dendrite, dendrite.input_axes if self.reads else dendrite.unit_axes)


def _by_side(groups: Iterable[Group], mark: Callable[[Group, Site], Tensor]) -> dict[Side, Tensor]:
    """`mark` of the groups' sites, added up on each side: makers, then norms, then readers."""
    marks: dict[Side, Tensor] = {}
    for group in groups:
        own = torch.arange(group.width)
        places = [(layer, Site(own, known_layout(layer).axis), False) for layer in group.makers]
        places += [(layer, site, makes_units(layer)) for layer, site in group.sites.items()]
        for layer, site, reads in places:
            side = Side(layer, site.axis, reads)
            marks[side] = mark(group, site) + marks.get(side, False)
    return {s: marks[s] for s in sorted(marks, key=lambda s: (s.reads, not makes_units(s.layer)))}


def positions_of(units: Mapping[Group, Tensor]) -> dict[Side, Tensor]:
    """For each side that the groups reach, True at the units with the given numbers."""
    return _by_side(units, lambda group, site: torch.isin(site.units, units[group]))


def remove_units(edit: Edit, removed: Mapping[Group, Tensor]) -> None:
    """Take the units with the given numbers out of each group."""
    for side, gone in positions_of(removed).items():
        _resize(edit, side, (~gone).nonzero()[:, 0])


def add_units(
    group: Group, count: int, edit: Edit, seed: int, others: Iterable[Group] = ()
) -> None:
    """Add units with random inputs and zero outputs. The sites of `others` are kept up to date.

    Under a norm `count` must be the group's width. Each new unit then copies the inputs of an old
    one, which leaves the norm's statistics as they are (Net2Net, Chen et al. 2016). The norm gives
    the copy the opposite sign, so that after a ReLU it is a new feature from the start.
    """
    generator = torch.Generator().manual_seed(seed)
    for side, gaps in _by_side([group], partial(_gaps, count)).items():
        index = _index_with(gaps)
        fresh, copies = index < 0, group.norm is not None and not side.reads
        _resize(edit, side, index.masked_scatter(fresh, index[~fresh]) if copies else index)
        for module, key, dim in side.tensor_axes():
            tensor = getattr(module, key)
            if side.reads and key == MASK:
                tensor |= _at_inputs(side.layer, fresh, dim, tensor)
            elif copies and side.layer is group.norm:
                edit.overwrite(tensor, along(fresh, dim, tensor), -tensor)
            elif not side.reads and not copies:
                _start(edit, side.layer, (module, key, dim), fresh, generator)
        for other in others if side.reads or side.layer not in group.makers else ():
            if site := other.sites.get(side.layer):
                other.sites[side.layer] = Site(site.units[index].where(index >= 0, -1), site.axis)


def restart_units(edit: Edit, units: Mapping[Group, Tensor]) -> None:
    """Give the units with the given numbers random inputs and zero outputs. Masks stay."""
    for side, fresh in positions_of(units).items():
        for module, key, dim in side.tensor_axes():
            if not side.reads and key != MASK:
                _start(edit, side.layer, (module, key, dim), fresh, edit.generator)
    silence_units(edit, units)


def silence_units(edit: Edit, units: Mapping[Group, Tensor]) -> None:
    """Zero the weights that read the units with the given numbers."""
    for side, silent in positions_of(units).items():
        for module, key, dim in side.tensor_axes():
            if side.reads and isinstance(tensor := getattr(module, key), nn.Parameter):
                edit.overwrite(tensor, _at_inputs(side.layer, silent, dim, tensor), 0.0)


def _gaps(count: int, group: Group, site: Site) -> Tensor:
    """How many new positions follow each old one: new units come after the last of their block."""
    block, each = group.width // group.blocks, count // group.blocks
    units, lengths = site.units, torch.ones_like(site.units)
    if not group.interleaved:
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


def _resize(edit: Edit, side: Side, index: Tensor) -> None:
    """Put the old position `index[i]` at i, and zeros where that is -1."""
    layer, layout = side.layer, known_layout(side.layer)
    groups = groups_of(layer) if side.reads else 1
    for module, key, dim in list(side.tensor_axes()):
        edit.rearrange(module, key, partial(_take, dim=dim, index=index, groups=groups))
        if module is not layer and is_stock(module) and key == "weight":  # a part of a dendrite
            inner = known_layout(module)
            for attribute in inner.input_sizes if dim else inner.output_sizes:
                setattr(module, attribute, module.get_parameter(key).shape[dim])
    for attribute in layout.input_sizes if side.reads else layout.output_sizes:
        if isinstance(old := getattr(layer, attribute), tuple | list):
            shape = list(old)
            shape[side.axis] = len(index)
            setattr(layer, attribute, tuple(shape))
        else:
            setattr(layer, attribute, len(index))


def _present(module: nn.Module, axes: Iterable[tuple[str, int]]) -> Iterator[TensorAxis]:
    for name, dim in axes:
        path, _, key = name.rpartition(".")
        if key in own_tensors(owner := module.get_submodule(path)):
            yield owner, key, dim
        if key == "weight" and mask_of(owner) is not None:
            yield owner, MASK, dim


def _at_inputs(layer: nn.Module, positions: Tensor, dim: int, like: Tensor) -> Tensor:
    """A flag for each of the layer's inputs, shaped to broadcast over its weight `like`."""
    groups = groups_of(layer)
    if groups == 1:
        return along(positions, dim, like)
    rows = positions.to(like.device).view(groups, -1).repeat_interleave(len(like) // groups, 0)
    return rows.view(*rows.shape, *[1] * (like.ndim - 2))


def _take(tensor: Tensor, dim: int, index: Tensor, groups: int = 1) -> Tensor:
    """Each of the `groups` of a convolution's rows sees only its own share of the inputs."""
    if groups == 1:
        taken = tensor.index_select(dim, index.clamp(min=0).to(tensor.device))
        return taken.masked_fill_(along(index < 0, dim, taken), 0)
    share, parts = tensor.shape[dim], []
    for number, own in enumerate(index.view(groups, -1)):
        if (own[own >= 0] // share != number).any():
            raise ValueError("the groups of a convolution would differ in size")
        parts.append(_take(tensor.chunk(groups)[number], dim, own - number * share))
    return torch.cat(parts)


def _start(
    edit: Edit, layer: nn.Module, tensor_axis: TensorAxis, fresh: Tensor, generator: torch.Generator
) -> None:
    """Give the `fresh` units' slices of one tensor of `layer` the values of a new layer."""
    module, key, dim = tensor_axis
    tensor: Tensor = getattr(module, key)
    is_plain = module is layer and is_stock(layer) and not is_registered(layer)
    is_drive = any(module is d and d.has_drive for d in dendrites_of(layer))
    values: Tensor | float
    if key == MASK:
        values = True
    elif key in ("gate", "links") and module is not layer:
        values = 0.0
    elif key in ("weight", "bias") and (is_drive or is_plain):
        # Uniform within 1 / sqrt(fan_in), as torch starts a Linear or convolution.
        bound = module.get_parameter("weight")[0].numel() ** -0.5
        values = torch.empty(tensor.shape).uniform_(-bound, bound, generator=generator).to(tensor)
    elif key in _NEUTRAL and not (is_registered(layer) or isinstance(layer, Host | nn.PReLU)):
        values = _NEUTRAL[key]
    else:
        # Nothing is known of how this layer starts, so the new values are drawn from its old ones.
        pool = tensor.detach().movedim(dim, 0)[~fresh.to(tensor.device)].flatten()
        pool = pool if len(pool) else tensor.detach().flatten()
        values = pool[torch.randint(len(pool), tensor.shape, generator=generator).to(pool.device)]
    edit.overwrite(tensor, along(fresh, dim, tensor), values)
