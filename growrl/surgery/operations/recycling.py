"""Finding dormant units, and restarting them at constant size."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from growrl.errors import GrowrlError
from growrl.surgery.analysis.activity import Activity
from growrl.surgery.analysis.calling import draw
from growrl.surgery.analysis.groups import Group, known_layout
from growrl.surgery.analysis.layers import MASK
from growrl.surgery.analysis.state import Seed
from growrl.surgery.operations.arguments import check_number
from growrl.surgery.operations.resizing import (
    at_inputs,
    dropped_positions,
    input_slots,
    output_slots,
    start_units,
)
from growrl.surgery.operations.selection import Layers, NetworkAnalysis
from growrl.surgery.transaction.edits import Change, Edit
from growrl.surgery.transaction.train_state import operate


def dormant_share(net: nn.Module, batch: Any, *, threshold: float = 0.0) -> dict[str, float]:
    """For each hidden layer, the share of its units that `recycle` would call dormant."""
    check_number("threshold", threshold, zero=True, below=1)
    analysis = NetworkAnalysis(net)
    groups = list(dict.fromkeys(group for group in analysis.groups.values() if not group.locked))
    return {
        name: int(dormant.sum()) / group.width
        for group, dormant in _dormant(_activity(net, groups, batch), threshold).items()
        for name in analysis.names_of([group])
    }


def _activity(net: nn.Module, groups: Sequence[Group], batch: Any) -> dict[Group, Tensor]:
    """Each unit's mean absolute activation."""
    measured = Activity(net, groups, draw(net, batch, calls=1)).forward
    return {g: total.sum(0) / places.sum(0) for g, (_, total, places) in measured.items()}


def _dormant(scores: dict[Group, Tensor], threshold: float) -> dict[Group, Tensor]:
    return {group: score <= threshold * score.mean() for group, score in scores.items()}


def recycle(
    net: nn.Module, batch: Any, *, threshold: float = 0.0, layers: Layers = None, seed: Seed = None
) -> Change:
    """Restart dormant units, in place, with fresh inputs and zero outputs.

    Args:
        net: A wrapped network.
        batch: Inputs on which to look for dormant units. A larger batch makes fewer mistakes.
        threshold: A unit is dormant if its mean absolute activation is at most this share of its
            layer's. At 0 only dead units restart, and the outputs on the batch stay the same.
        layers: Names as in `named_modules`. None is every hidden layer.
        seed: A number or generator. With None, torch's global generator is used.
    """
    check_number("threshold", threshold, zero=True, below=1)

    def work(edit: Edit) -> None:
        analysis = NetworkAnalysis(net)
        scores = _activity(net, analysis.select_groups("recycle", layers), batch)
        if not all(score.isfinite().all() for score in scores.values()):
            raise GrowrlError("Some activations are not finite. Check the batch and the weights.")
        found = _dormant(scores, threshold)
        units = {
            group: dormant.nonzero()[:, 0] for group, dormant in found.items() if dormant.any()
        }
        reached = dropped_positions(units)
        starts = {m: (found[g], known_layout(m).axis) for g in units for m in g.makers}
        starts |= {layer: side for layer, side in reached.items() if not known_layout(layer).inputs}
        for layer, (fresh, axis) in starts.items():
            for slot in output_slots(layer, known_layout(layer), axis):
                if slot[1] != MASK:
                    start_units(edit, layer, slot, fresh, edit.generator)
        for layer, (positions, _) in reached.items():
            layout = known_layout(layer)
            for module, key, dim in input_slots(layer, layout) if layout.inputs else ():
                if isinstance(tensor := getattr(module, key), nn.Parameter):
                    edit.overwrite(tensor, at_inputs(layer, positions, dim, tensor), 0.0)
        edit.layers = analysis.names_of(units)
        edit.details = {
            "recycled": {name: len(units[g]) for g in units for name in analysis.names_of([g])}
        }

    return operate(net, "recycle", work, seed)
