"""Asking any criterion for its scores: a function, or one of Torch-Pruning's importances."""

import copy
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from growrl.errors import GrowrlError
from growrl.plugins import fault, find, running
from growrl.surgery.analysis.activity import Activity
from growrl.surgery.analysis.calling import loss_on, run_on
from growrl.surgery.analysis.groups import makes_units
from growrl.surgery.analysis.layers import Host, is_stock
from growrl.surgery.analysis.state import observing, remember_tables
from growrl.surgery.analysis.units import Units


def scores_of(criterion: Any, units: Any) -> Tensor | None:
    """One checked score for each of `units`. A class stands for an instance with its defaults.

    None comes from an importance that does not apply, as that of a norm's scale without a norm.
    """
    from torch_pruning.pruner.importance import Importance

    function = find("criterion", criterion)
    with running("criterion", criterion):
        function = function() if isinstance(function, type) else function
        if not isinstance(function, Importance):
            given = function(units)
        elif (given := _importance(function, units)) is None:
            return None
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
        # Torch-Pruning takes a LayerNorm to have a single axis.
        flat = len(getattr(layer, "normalized_shape", ())) < 2
        if flat and (pruner := tp.function.PrunerBox.get(node.type)):
            handler = pruner.prune_in_channels if reads else pruner.prune_out_channels
            group.add_dep(
                tp.dependency.Dependency(handler, handler, node, node),
                (places >= 0).nonzero()[:, 0].tolist(),
            )
            group[-1].root_idxs = places[places >= 0].tolist()
    with observing(activity.net, grad=True), ExitStack() as stack:
        # An importance that fails leaves its hooks behind.
        stack.callback(remember_tables(m._forward_hooks for m in activity.net.modules()))
        scores = _fed(importance, activity)(group)
    # If the first layer that it scores reads a flatten, Torch-Pruning pads the result with zeros.
    padded = torch.is_tensor(scores) and scores.ndim == 1 and not scores[len(units) :].any()
    return scores[: len(units)] if padded else scores


def _fed(importance: Any, activity: Activity) -> Any:
    """The importance, with the statistics that its own training loop would have collected."""
    from torch_pruning import importance as kinds

    net, loss = activity.net, activity.loss
    by_curvature = isinstance(importance, kinds.GroupHessianImportance | kinds.OBDCImportance)
    by_gradient = by_curvature or isinstance(importance, kinds.GroupTaylorImportance)
    if hasattr(importance, "compute_importance"):
        activity.require("batches")
        with importance.compute_importance(net):
            for batch in activity.batches:
                run_on(net, batch)
    elif loss and activity.batches:
        trained = [parameter for parameter in net.parameters() if parameter.requires_grad]
        sums = [torch.zeros_like(parameter) for parameter in trained]
        for batch in activity.batches:
            slopes = torch.autograd.grad(loss_on(net, loss, batch), trained, materialize_grads=True)
            for total, slope in zip(sums, slopes, strict=True):
                total += slope.square() if by_curvature else slope
        for parameter, total in zip(trained, sums, strict=True):
            parameter.grad = total
        if isinstance(importance, kinds.OBDCImportance):
            importance = copy.copy(importance)
            grads = {m: m.weight.grad for m in net.modules() if is_stock(m) and isinstance(m, Host)}
            importance.Fisher = {m: g.flatten(1) for m, g in grads.items() if g is not None}
            importance.steps, importance.num_classes = len(activity.batches), None
    elif by_gradient and all(parameter.grad is None for parameter in net.parameters()):
        # Gradients that the caller had left on the parameters would do, as in Torch-Pruning.
        activity.require("batches", "loss")
    return importance
