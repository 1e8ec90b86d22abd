"""Resizing that proves itself on the example: a cut equals masking, and growth changes nothing."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from growrl.surgery.analysis.calling import first_line
from growrl.surgery.analysis.groups import Group, known_layout
from growrl.surgery.analysis.paths import Path, agree, as_it_is, replay
from growrl.surgery.analysis.positions import along
from growrl.surgery.analysis.state import borrowed
from growrl.surgery.operations.resizing import add_units, dropped_positions, remove_units
from growrl.surgery.transaction.edits import Edit


class UnsafeError(Exception):
    """The resized network does not compute what it should. The message says why."""


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except UnsafeError:
        raise
    except Exception as error:
        raise UnsafeError(
            f"the network fails at another width ({first_line(error)}), as when a size is written "
            "into forward"
        ) from error


def cut(
    edit: Edit,
    layers: Collection[nn.Module],
    paths: Sequence[Path],
    removed: Mapping[Group, Tensor],
) -> None:
    """Remove units, and raise `UnsafeError` unless that equals masking them on every path."""
    dropped = dropped_positions(removed)
    layouts = {layer: known_layout(layer) for layer in dropped}
    # Fewer units give a norm other statistics, so the two are compared with such norms bypassed.
    norms = {layer for layer in dropped if layouts[layer].mixes}

    def bypassing(layer: nn.Module, inputs: list[Tensor], compute: Callable[..., Any]) -> Any:
        return inputs[0].clone() if layer in norms else compute()

    def masking(layer: nn.Module, inputs: list[Tensor], compute: Callable[..., Any]) -> Any:
        if layer not in dropped or not layouts[layer].inputs:
            return bypassing(layer, inputs, compute)
        gone, axis = dropped[layer]
        return compute(inputs[0].masked_fill(along(gone, axis, inputs[0]), 0))

    with _explained():
        masked = [replay(edit.net, layers, path.script, masking) for path in paths]
        remove_units(edit, removed)
        for path, expected in zip(paths, masked, strict=True):
            outputs = replay(edit.net, layers, path.script, bypassing).outputs
            if not agree(expected.outputs, outputs):
                raise UnsafeError("removing its units does not equal masking them")
            if norms:
                replay(edit.net, layers, path.script, as_it_is)


def extend(
    edit: Edit,
    layers: Collection[nn.Module],
    paths: Sequence[Path],
    added: Mapping[Group, int],
    seed: int,
) -> None:
    """Add units, and raise `UnsafeError` unless the outputs stay the same on every path."""

    def attempt(edit: Edit, interleaved: bool) -> bool:
        add_units(edit, added, torch.Generator().manual_seed(seed), interleaved=interleaved)
        # The example's own path runs free, since new units must not tip a condition either.
        scripts = [(), *(path.script for path in paths[1:])]
        return all(
            agree(path.outputs, replay(edit.net, layers, script, as_it_is).outputs)
            for path, script in zip(paths, scripts, strict=True)
        )

    with _explained():
        interleaved = False
        if any(group.width == 1 for group in added):
            with borrowed(edit.net):
                interleaved = not attempt(Edit(edit.net), False)
        if not attempt(edit, interleaved):
            raise UnsafeError("new units would change the outputs")
