import growrl
from growrl.errors import NothingToDoError, NotYetError
from growrl.tracking.steps.base import Context, LayerStep, Network
from growrl.tracking.steps.settings import shared


class Recycle(LayerStep):
    """Restart dormant units, as ReDo does (Sokar et al. 2023)."""

    needs = ("batches",)

    dormant_threshold: float = shared(0.025, ge=0, lt=1)
    """A unit is dormant when its mean activity is at most this share of its layer's mean."""

    def check(self, net: Network, context: Context) -> None:
        self.check_layers(net, "recycle")

    def apply(self, net: Network, context: Context) -> None:
        change = growrl.recycle(
            net,
            context.batch,
            threshold=self.dormant_threshold,
            layers=self.layers,
            seed=context.seed,
        )
        if not change.layers:
            raise (NotYetError if context.stages > 1 else NothingToDoError)("no unit is dormant")
