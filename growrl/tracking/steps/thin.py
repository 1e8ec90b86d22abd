import growrl
from growrl.tracking.steps.base import Context, Network
from growrl.tracking.steps.distill import Distill
from growrl.tracking.steps.settings import shared


class Thin(Distill):
    """Distill as `growrl compress` does: mask single weights across layers while teaching."""

    cuts = True

    sparsity: float = shared(0.9, gt=0, lt=1)
    """The share of weights that a sparsify or thin step masks, unless it cuts to a target."""

    @property
    def completes_cut(self) -> bool:
        return False

    def apply(self, net: Network, context: Context) -> None:
        start = self.check(net, context) or net
        if context.budget:
            self.teach(net, context, **context.budget.thinning(start))
        else:
            share = (1 - self.sparsity) ** 0.5**context.failures
            own = max(1, round(share * growrl.surgery.count_parameters(start)))
            self.teach(net, context, target_parameters=context.target_parameters or own)
