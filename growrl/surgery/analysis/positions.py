"""Where each unit of a layer lands in the inputs of the layers that read it.

Half of the units are set to NaN, which survives every activation and pooling, and the readers note
where it arrives. One such pass for each bit of the unit's number, and one for its complement, tell
every position's unit, whatever `forward` permutes, flattens, splits or concatenates on the way.
Layers that have no reader in common share these passes, so a deep network needs no more of them.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from growrl.surgery.analysis.calling import map_tensors
from growrl.surgery.analysis.layouts import layout_of, width_of
from growrl.surgery.analysis.paths import Trace


@dataclass(frozen=True)
class Site:
    """The place of a group's units in one layer's input."""

    units: Tensor
    """For each position along `axis`, the unit that it carries, or -1."""
    axis: int


def along(values: Tensor, axis: int, like: Tensor) -> Tensor:
    """One-dimensional `values`, shaped to broadcast along `axis` of `like`."""
    return values.to(like.device).view(-1, *[1] * (like.ndim - 1 - axis % like.ndim))


def collapse(tensor: Tensor, axis: int) -> Tensor:
    """`tensor` as [size of `axis`, everything else]."""
    return tensor.movedim(axis, 0).reshape(tensor.shape[axis], -1)


def locate(
    trace: Trace, sources: Collection[nn.Module], readers: Collection[nn.Module]
) -> dict[nn.Module, Site | None]:
    """The site of the sources' units in each of `readers` that they really reach.

    None says that a position in the reader's input depends on several units.
    """
    numbers = torch.arange(max(map(width_of, sources)))
    bits = range(max(len(numbers) - 1, 1).bit_length())
    ones = [_spread(trace, sources, readers, numbers >> b & 1 == 1) for b in bits]
    zeros = [_spread(trace, sources, readers, numbers >> b & 1 == 0) for b in bits]
    sites: dict[nn.Module, Site | None] = {}
    for reader, axis in ones[0]:
        one, zero = (torch.stack([hits[reader, axis] for hits in side]) for side in (ones, zeros))
        if sites.get(reader) is None and (reached := one[0] | zero[0]).any():
            units = (one * 2 ** torch.arange(len(one))[:, None]).sum(0)
            sites[reader] = None if (one & zero).any() else Site(units.where(reached, -1), axis)
    return sites


def _spread(
    trace: Trace, sources: Collection[nn.Module], readers: Collection[nn.Module], chosen: Tensor
) -> dict[tuple[nn.Module, int], Tensor]:
    """For each reader and axis that could hold units, the positions that `chosen` units reach."""
    hits: dict[tuple[nn.Module, int], Tensor] = {}
    recorded = iter(trace.calls)

    def visit(layer: nn.Module, inputs: list[Tensor], _: Callable[..., Any]) -> Any:
        output, layout = map_tensors(Tensor.nan_to_num, next(recorded)[1]), layout_of(layer)
        if layout is not None and layer in readers:
            arrived = inputs[0].isnan()
            several = hasattr(layer, "normalized_shape")
            for axis in range(layout.axis, 0) if several else [layout.axis]:
                here = collapse(arrived, axis).any(1).cpu()
                hits[layer, axis] = here | hits.get((layer, axis), False)
            if not layout.inputs:
                if arrived.shape != output.shape:
                    arrived = along(collapse(arrived, layout.axis).any(1), layout.axis, output)
                output = output.masked_fill(arrived, torch.nan)
        if layout is not None and layer in sources:
            own = chosen[: output.shape[layout.axis]]
            output = output.masked_fill(along(own, layout.axis, output), torch.nan)
        return output

    trace.replay(visit)
    return hits
