"""Finding dormant units, and restarting them at constant size."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from growrl.errors import GrowrlError
from growrl.surgery.analysis.activity import Activity
from growrl.surgery.analysis.calling import draw
from growrl.surgery.analysis.groups import Group
from growrl.surgery.analysis.state import Seed
from growrl.surgery.operations.arguments import Fraction, checked_arguments
from growrl.surgery.operations.resizing import restart_units
from growrl.surgery.operations.selection import Layers, NetworkAnalysis
from growrl.surgery.transaction.edits import Change, Edit
from growrl.surgery.transaction.train_state import operate


@checked_arguments
def dormant_share(net: nn.Module, batch: Any, *, threshold: Fraction = 0.0) -> dict[str, float]:
    """For each hidden layer, the share of its units that `recycle` would call dormant."""
    analysis = NetworkAnalysis(net)
    groups = list(dict.fromkeys(group for group in analysis.groups.values() if not group.locked))
    dormant = _dormant(net, groups, batch, threshold)
    return analysis.by_name({group: len(dormant[group]) / group.width for group in groups})


@checked_arguments
def dormant_units(
    net: nn.Module, batch: Any, *, threshold: Fraction = 0.0, layers: Layers = None
) -> dict[str, list[int]]:
    """The dormant units that can be removed, by layer, in the form that `prune` takes as `remove`.

    The groups of a convolution or norm each give up as many, and each keeps a unit.
    """
    analysis, found = NetworkAnalysis(net), {}
    groups = analysis.select_groups("prune", layers)
    for group, units in _dormant(net, groups, batch, threshold, strict=True).items():
        size = group.width // group.blocks
        blocks = [units[units // size == block].tolist() for block in range(group.blocks)]
        if count := min(size - 1, *map(len, blocks)):
            found[analysis.names[group.makers[0]]] = [u for own in blocks for u in own[:count]]
    return found


def _dormant(
    net: nn.Module, groups: Sequence[Group], batch: Any, threshold: float, strict: bool = False
) -> dict[Group, Tensor]:
    """The numbers of the units whose mean absolute activation is low for their layer."""
    measured = Activity(net, groups, draw(net, batch, calls=1)).forward
    scores = {g: total.sum(0) / places.sum(0) for g, (_, total, places) in measured.items()}
    if strict and not all(score.isfinite().all() for score in scores.values()):
        raise GrowrlError("Some activations are not finite. Check the batch and the weights.")
    return {g: (score <= threshold * score.mean()).nonzero()[:, 0] for g, score in scores.items()}


@checked_arguments
def recycle(
    net: nn.Module,
    batch: Any,
    *,
    threshold: Fraction = 0.0,
    layers: Layers = None,
    seed: Seed = None,
) -> Change:
    """Restart dormant units, in place, with fresh inputs and zero outputs.

    This is ReDo: Sokar et al. 2023, The Dormant Neuron Phenomenon in Deep Reinforcement Learning.

    Args:
        net: A wrapped network.
        batch: Inputs on which to look for dormant units. A larger batch makes fewer mistakes.
        threshold: A unit is dormant if its mean absolute activation is at most this share of its
            layer's. At 0 only dead units restart, and the outputs on the batch stay the same.
        layers: Names as in `named_modules`. None is every hidden layer.
        seed: A number or generator. With None, torch's global generator is used.
    """

    def work(edit: Edit) -> None:
        analysis = NetworkAnalysis(net)
        found = _dormant(net, analysis.select_groups("recycle", layers), batch, threshold, True)
        dormant = {group: units for group, units in found.items() if len(units)}
        restart_units(edit, dormant)
        counts = analysis.by_name({group: len(units) for group, units in dormant.items()})
        edit.layers, edit.details = list(counts), {"recycled": counts}

    return operate(net, "recycle", work, seed)
