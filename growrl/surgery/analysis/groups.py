"""Groups of units that must be added or removed together, and the layers that follow them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import nn

from growrl.surgery.analysis.calling import first_line
from growrl.surgery.analysis.coupling import find_readers
from growrl.surgery.analysis.layers import groups_of
from growrl.surgery.analysis.layouts import Layout, layout_of, own_tensors, width_of
from growrl.surgery.analysis.paths import Trace
from growrl.surgery.analysis.positions import MixedUnitsError, Site, locate

IS_OUTPUT = "its units are outputs of the network"


@dataclass(eq=False)
class Group:
    """Unit i of every maker is one unit: a residual sum, say, ties several layers together."""

    makers: list[nn.Module]
    width: int
    sites: dict[nn.Module, Site] = field(default_factory=dict)
    locked: str | None = None
    """Why no operation may touch these units."""
    interleaved: bool = False
    """Whether a flatten will interleave further units with the only one, as a trial shows."""

    @property
    def blocks(self) -> int:
        """Into how many equal runs the units fall, which must all keep one length."""
        counts = [_blocks(layer) for layer in self.makers]
        for layer, site in self.sites.items():
            reached = len(site.units[site.units >= 0].unique())
            if len(site.units) == reached == self.width:
                counts.append(_blocks(layer))
            elif self.width % reached == 0:
                counts.append(self.width // reached)
        return math.lcm(*counts)

    @property
    def readers(self) -> dict[nn.Module, Site]:
        """The layers whose weights take these units in, without those that only pass them on."""
        return {layer: site for layer, site in self.sites.items() if makes_units(layer)}

    @property
    def norm(self) -> nn.Module | None:
        """A layer that normalises across these units, if there is one."""
        return next((layer for layer in self.sites if known_layout(layer).mixes), None)


def known_layout(layer: nn.Module) -> Layout:
    """The layout of a layer that is known to have one."""
    layout = layout_of(layer)
    assert layout is not None
    return layout


def makes_units(layer: nn.Module) -> bool:
    """Whether the layer has units of its own, unlike a norm or a depthwise convolution."""
    layout = layout_of(layer)
    return layout is not None and bool(layout.inputs)


def _blocks(layer: nn.Module) -> int:
    if isinstance(layer, nn.GroupNorm):
        return layer.num_groups
    return groups_of(layer) if makes_units(layer) else 1


def find_groups(trace: Trace, left_alone: Mapping[nn.Module, str]) -> list[Group]:
    """One group for each set of tied layers among those that make units and may be changed."""
    names = trace.names
    makers = [layer for layer in names if layer not in left_alone and makes_units(layer)]
    try:
        reached = find_readers(trace, names.keys() - {*makers, *left_alone})
    except Exception as error:
        reason = f"autograd cannot trace the network ({first_line(error)})"
        return [Group([layer], width_of(layer), locked=reason) for layer in makers]
    groups: list[Group] = []
    for maker in makers:
        group, readers = Group([maker], width_of(maker)), reached[maker]
        stuck = [layer for layer in names if layer in readers and layer in left_alone]
        if None in readers or not (stuck or any(r and makes_units(r) for r in readers)):
            group.locked = IS_OUTPUT
        elif stuck:
            group.locked = f"it feeds {names[stuck[0]]!r}, which is left alone"
        else:
            try:
                group.sites = locate(trace, maker, [r for r in names if r in readers])
            except MixedUnitsError as error:
                group.locked = f"its units are mixed on their way to {names[error.args[0]]!r}"
            except Exception as error:
                group.locked = f"its units cannot be followed ({first_line(error)})"
        if not group.locked and not group.readers:
            group.locked = "its units cannot be followed to the next layer"
        for layer in names:
            if layer not in trace.called and not group.locked and _might_read(layer, group):
                group.locked = f"it may feed {names[layer]!r}, which the example does not reach"
        for other in [other for other in groups if _overlap(group, other)]:
            groups.remove(other)
            group = _merge(other, group, names)
        groups.append(group)
    return sorted(groups, key=lambda group: makers.index(group.makers[0]))


def _might_read(unreached: nn.Module, group: Group) -> bool:
    """A layer that only training or another method calls must still fit afterwards."""
    sizes = {group.width, *(len(site.units) for site in group.sites.values())}
    layout, tensors = layout_of(unreached), own_tensors(unreached)
    if layout is None:
        return any(size in sizes for p in unreached.parameters() for size in p.shape[1:])
    axes = layout.inputs or layout.outputs
    return any(tensors[key].shape[dim] in sizes for key, dim in axes.items() if key in tensors)


def _overlap(first: Group, second: Group) -> bool:
    # A single unit that meets a wider layer, as a gate does, is broadcast and ties nothing.
    if (first.width == 1) != (second.width == 1):
        return False
    return any(
        site.axis == other.axis and bool(((site.units >= 0) & (other.units >= 0)).any())
        for layer, site in first.sites.items()
        if (other := second.sites.get(layer))
    )


def _merge(first: Group, second: Group, names: Mapping[nn.Module, str]) -> Group:
    merged = Group([*first.makers, *second.makers], first.width, {**first.sites, **second.sites})
    aligned = first.width == second.width
    for layer in first.sites.keys() & second.sites.keys():
        a, b = first.sites[layer], second.sites[layer]
        aligned &= a.axis == b.axis and bool(
            ((a.units == b.units) | (a.units < 0) | (b.units < 0)).all()
        )
        if aligned:
            merged.sites[layer] = Site(torch.maximum(a.units, b.units), a.axis)
    merged.locked = first.locked or second.locked
    if not aligned:
        pair = f"{names[first.makers[0]]!r} and {names[second.makers[0]]!r}"
        merged.locked = f"the units of {pair} meet, but not one to one"
    return merged
