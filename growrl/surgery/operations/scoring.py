"""Asking any criterion for its scores: a function, or one of Torch-Pruning's importances."""

from typing import Any

import torch
from torch import Tensor

from growrl.errors import GrowrlError
from growrl.plugins import fault, find, running
from growrl.surgery.analysis.calling import loss_on, run_on
from growrl.surgery.analysis.groups import makes_units
from growrl.surgery.analysis.state import observing
from growrl.surgery.analysis.units import Units


def scores_of(criterion: Any, units: Any) -> Tensor:
    """One checked score for each of `units`. A class stands for an instance with its defaults."""
    from torch_pruning.pruner.importance import Importance

    function = find("criterion", criterion)
    with running("criterion", criterion):
        function = function() if isinstance(function, type) else function
        given = (
            _importance(function, units) if isinstance(function, Importance) else function(units)
        )
        scores = torch.as_tensor([] if given is None else given).detach().cpu().double()
    if scores.shape != (len(units),):
        what = f"gave the shape {list(scores.shape)} for the {len(units)} units of {units.name!r}"
        raise fault("criterion", criterion, f"{what}, and must give one score for each")
    if scores.isnan().any():
        raise fault("criterion", criterion, f"gave NaN for {units.name!r}")
    return scores


def _importance(importance: Any, units: Units) -> Any:
    """Call it on a group of growrl's making, whose positions are right after any flatten."""
    import torch_pruning as tp

    if not isinstance(units, Units):
        raise GrowrlError("Torch-Pruning's importances rank units, not whole dendrites")
    activity, group, own = units.activity, tp.Group(), torch.arange(len(units))
    reached = [(layer, site.units, makes_units(layer)) for layer, site in units.group.sites.items()]
    for layer, places, reads in [*((maker, own, False) for maker in units.group.makers), *reached]:
        node = tp.dependency.Node(layer, None)
        if pruner := tp.function.PrunerBox.get(node.type):
            handler = pruner.prune_in_channels if reads else pruner.prune_out_channels
            group.add_dep(
                tp.dependency.Dependency(handler, handler, node, node),
                (places >= 0).nonzero()[:, 0].tolist(),
            )
            group[-1].root_idxs = places[places >= 0].tolist()
    net = activity.net
    by_gradient = tp.importance.GroupTaylorImportance | tp.importance.GroupHessianImportance
    with observing(net, grad=True):
        if hasattr(importance, "compute_importance"):
            activity.require("batches")
            with importance.compute_importance(net):
                for batch in activity.batches:
                    run_on(net, batch)
        elif activity.loss and activity.batches:
            net.zero_grad()
            for batch in activity.batches:
                loss_on(net, activity.loss, batch).backward()
        elif isinstance(importance, by_gradient) and all(p.grad is None for p in net.parameters()):
            activity.require("batches", "loss")
        return importance(group)
