import growrl
from growrl.options import Count
from growrl.tracking.steps.base import Context, Network
from growrl.tracking.steps.growth import RandomGrowth
from growrl.tracking.steps.settings import shared


class Widen(RandomGrowth):
    """Add units or channels."""

    units: Count | None = shared(None, ge=1, le=10_000)
    """New units or channels in a widened layer (none: a quarter more)."""

    def check(self, net: Network, context: Context) -> None:
        self.check_layers(net, "widen")
        if self.layers and self.units:  # A layer under a norm cannot grow by just any number.
            growrl.widen(growrl.copy_of(net), self.layers, self.units, seed=0)

    def apply(self, net: Network, context: Context) -> None:
        growrl.widen(net, self.layers, self.units, **self.options(context))
