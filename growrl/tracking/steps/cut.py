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
        size = target
        if context.stages > 1:
            # A gradual cut ends where the same cut would, made at once.
            size = context.stage_size(
                lambda: target or self.cut(surgery.copy_of(net), context).parameters_after
            )
        try:
            if not self.cut(net, replace(context, target_parameters=size)).layers:
                raise NothingToDoError("the network is that sparse already")
        except (surgery.OutOfReachError, NothingToDoError):
            if target is None:
                raise
            # The target binds even where growth elsewhere has put it out of the step's reach.
            growrl.prune(net, target_parameters=size, seed=context.seed)
