from contextlib import suppress

import growrl
from growrl.errors import GrowrlError, NotYetError
from growrl.tracking.steps.base import Context, Network
from growrl.tracking.steps.dendrites import DendriteSettings

_BATCHES = 16
_LEAST_GROWTH = 1.5  # A smaller step would gain too little for a trial to show it.


class Grow(DendriteSettings):
    """Widen, deepen or add dendrites, wherever the most is to be gained for each parameter."""

    needs = ("batches", "loss")

    def check(self, net: Network, context: Context) -> None:
        growrl.surgery.dendrite_kind(self.kind)
        for name in self.layers or ():
            one = self.model_copy(update={"layers": (name,)})
            try:
                one.check_layers(net, "dendrites")
            except GrowrlError:  # One way to grow is enough, and a noisy layer can only widen.
                one.check_layers(net, "widen")

    def apply(self, net: Network, context: Context) -> str:
        assert context.loss
        batches, size = [context.batch() for _ in range(_BATCHES)], growrl.size(net).parameters
        ranked = growrl.surgery.prospects(
            net, self.layers, batches, context.loss, context.seed, **self.dendrite_options
        )
        if ranked and ranked[0].gain <= 0:
            raise NotYetError("no growth is expected to lower the loss")
        taken = []
        for prospect in ranked:
            if prospect.gain > 0 and growrl.size(net).parameters < _LEAST_GROWTH * size:
                with suppress(growrl.NothingToDoError):  # max_parameters leaves no room for it
                    prospect.apply(net, max_parameters=context.max_parameters)
                    taken.append(prospect.name)
        if not taken:
            raise growrl.NothingToDoError("no layer that is worth growing can, or has room to")
        rates = ", ".join(f"{prospect.name} {1000 * prospect.rate:.2g}" for prospect in ranked)
        return f"{' and '.join(taken)}, by the loss that 1,000 parameters should save: {rates}"
