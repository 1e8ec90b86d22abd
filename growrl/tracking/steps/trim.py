import growrl
from growrl.tracking.steps.base import Context, LayerStep, Network
from growrl.tracking.steps.settings import shared

_BATCHES = 16  # A unit that serves rare states would look dormant on a single batch.


class Trim(LayerStep):
    """Remove the dormant units, however many there are."""

    needs = ("batches",)
    default_stages = None

    dormant_threshold: float = shared(0.025, ge=0, lt=1)
    """A unit is dormant when its mean activity is at most this share of its layer's mean."""

    def check(self, net: Network, context: Context) -> None:
        self.check_layers(net, "prune")

    def apply(self, net: Network, context: Context) -> None:
        batches = [context.batch() for _ in range(_BATCHES)]
        dormant = growrl.surgery.dormant_units(
            net, batches, threshold=self.dormant_threshold, layers=self.layers
        )
        if not dormant:
            raise growrl.NothingToDoError("no unit is dormant")
        growrl.prune(net, remove=dormant)
