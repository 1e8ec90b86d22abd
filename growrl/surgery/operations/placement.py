"""Where growth pays: the loss that a candidate is expected to save, per parameter that it adds."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn

from growrl.errors import NothingToDoError
from growrl.surgery.analysis.calling import Batches, Loss, draw, loss_on
from growrl.surgery.analysis.sizes import count_parameters
from growrl.surgery.analysis.state import borrowed, draw_seed, observing
from growrl.surgery.operations.arguments import check_count, check_loss
from growrl.surgery.transaction.edits import Edit

_MOST_CANDIDATES = 10_000
_WORTHWHILE = 0.1
_STEP_SHARES = (1.0, 1 / 4, 1 / 16, 1 / 64, 1 / 256)


class Place(NamedTuple):
    """Where a network could grow. `grow(edit, seed)` does so, and changes only `layers`."""

    layers: Collection[nn.Module]
    grow: Callable[[Edit, int], None]

    def cost(self) -> int:
        """The number of parameters that it adds."""
        part = nn.ModuleList(self.layers)
        before = count_parameters(part)
        with borrowed(part):
            self.grow(Edit(part), 0)
            return count_parameters(part) - before


class NoRoomError(NothingToDoError):
    """Even the smallest growth would pass the `limit` that `setting` gives."""

    def __init__(self, needed: int, limit: int, setting: str = "max_parameters") -> None:
        super().__init__(
            f"The smallest growth needs {needed:,} parameters in all, and {setting} is {limit:,}. "
            "Raise it, or prune first."
        )
        self.needed, self.limit = needed, limit


@dataclass(frozen=True)
class GrowthCandidate:
    """The best candidate for one place. `gain` is None where there was no loss to measure."""

    seed: int
    cost: int
    gain: float | None = None

    @property
    def rate(self) -> float:
        """Expected loss reduction per added parameter."""
        return (self.gain or 0.0) / max(self.cost, 1)


def rank(
    net: nn.Module,
    places: Mapping[str, Place],
    batches: Batches,
    loss: Loss | None,
    candidates: int,
    generator: torch.Generator,
) -> dict[str, GrowthCandidate]:
    """The best candidate for each place: by falling rate with a loss, else the cheapest first."""
    check_count("candidates", candidates, most=_MOST_CANDIDATES)
    if loss is not None:
        check_loss("Ranking layers", batches, loss)
    data = draw(net, batches, calls=2) if loss else []
    found = {}
    for name, place in places.items():
        seeds = [draw_seed(generator) for _ in range(candidates if loss else 1)]
        best, gain = seeds[0], None
        if loss is not None:
            best = max(seeds, key=lambda seed: _measure(net, place, seed, data, loss, False))
            gain = _measure(net, place, best, data, loss, True)
        found[name] = GrowthCandidate(best, place.cost(), gain)
    return dict(sorted(found.items(), key=lambda item: (-item[1].rate, item[1].cost)))


def pays(candidate: GrowthCandidate, taken: Sequence[GrowthCandidate]) -> bool:
    """Whether the candidate's rate is within a tenth of that of the best one taken."""
    return not taken or candidate.gain is None or candidate.rate > _WORTHWHILE * taken[0].rate


def _measure(
    net: nn.Module, place: Place, seed: int, data: Sequence[Any], loss: Loss, search: bool
) -> float:
    """The squared slope of the loss along the new parameters; or, if `search`, its best drop.

    Slopes compare candidates for one place. They do not compare across layers, whose curvatures
    differ, so there the loss is measured at several steps down the slope.
    """
    with borrowed(net):
        edit = Edit(net)
        place.grow(edit, seed)
        new = {net.get_parameter(name): where for name, where in edit.new_elements().items()}
        start, slopes = 0.0, [torch.zeros_like(parameter) for parameter in new]
        for batch in data:
            with observing(net, grad=True):
                value = loss_on(net, loss, batch) / len(data)
                gradients = torch.autograd.grad(value, list(new), materialize_grads=True)
            start += value.item()
            for slope, gradient, where in zip(slopes, gradients, new.values(), strict=True):
                slope += gradient * where
        steepness = sum(float(slope.double().square().sum()) for slope in slopes)
        if not search or steepness == 0:
            return steepness
        # The longest step is twice the one that would take a linear loss to zero.
        longest, origins, lowest = 2 * abs(start) / steepness, [p.clone() for p in new], start
        for share in _STEP_SHARES:
            for parameter, origin, slope in zip(new, origins, slopes, strict=True):
                parameter.copy_(origin - share * longest * slope)
            with observing(net):
                lowest = min(lowest, sum(loss(net, batch).item() for batch in data) / len(data))
        return start - lowest
