"""What the steps that cut share: stages, and a target that binds."""

from dataclasses import replace

import growrl
from growrl.errors import NothingToDoError
from growrl.tracking.steps.base import Context, LayerStep, Network


class Cut(LayerStep):
    cuts = True

    def cut(self, net: Network, context: Context) -> "growrl.surgery.Change":
        """Cut to `context.target_parameters` or, without one, by the step's own share."""
        raise NotImplementedError

    def apply(self, net: Network, context: Context) -> None:
        surgery, target = growrl.surgery, context.target_parameters

        def cut_to(net: Network, size: int | None) -> "growrl.surgery.Change":
            return self.cut(net, replace(context, target_parameters=size))

        def final() -> int:
            if context.budget:
                return int(context.budget.size_after(net, cut_to))
            return target or cut_to(surgery.copy_of(net), None).parameters_after

        if context.stage < context.stages or (context.stages > 1 and not context.budget):
            size = context.stage_size(final)  # A gradual cut ends where one made at once would.
        else:
            size = target and final()
        try:
            if not cut_to(net, size).layers:
                raise NothingToDoError("the network is that sparse already")
        except (surgery.OutOfReachError, NothingToDoError):
            if target is None:
                raise
            # The target binds even where growth elsewhere has put it out of the step's reach.
            if not context.budget:  # which the tracker enforces after the last stage
                growrl.prune(net, target_parameters=size, seed=context.seed)
