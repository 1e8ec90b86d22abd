"""Choosing where to grow: by the loss that growth is expected to save for each new parameter."""

import math
from bisect import bisect_right
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Annotated, Any, NamedTuple

from pydantic import Field
from torch import nn

from growrl.errors import GrowrlError, NothingToDoError
from growrl.options import Count
from growrl.surgery.analysis.calling import Batches, Loss, draw
from growrl.surgery.analysis.sizes import count_parameters
from growrl.surgery.analysis.slopes import Slope
from growrl.surgery.analysis.state import borrowed, draw_seed
from growrl.surgery.transaction.edits import Edit

Candidates = Annotated[Count, Field(ge=1, le=10_000)]

_WORTHWHILE = 0.1  # as a share of the best place's rate


class Place(NamedTuple):
    """Where a network could grow. `grow(edit, seed, amount)` does so, and changes only `layers`."""

    layers: Collection[nn.Module]
    grow: Callable[[Edit, int, int], None]
    amounts: Sequence[int] = (1,)
    """By how much it can grow, in rising order. The last is wanted, if there is room for it."""

    def cost(self, amount: int) -> int:
        """The number of parameters that growing by `amount` adds."""
        part = nn.ModuleList(self.layers)
        before = count_parameters(part)
        with borrowed(part):
            self.grow(Edit(part), 0, amount)
            return count_parameters(part) - before


class NoRoomError(NothingToDoError):
    """Even the smallest growth would pass the `limit` that `setting` gives."""

    def __init__(self, needed: int, limit: int, setting: str = "max_parameters") -> None:
        super().__init__(
            f"The smallest growth needs {needed:,} parameters in all, and {setting} is {limit:,}. "
            "Raise it, or prune first."
        )
        self.needed, self.limit = needed, limit


class Candidate(NamedTuple):
    """The best random start at one place."""

    place: Place
    seed: int
    rate: float | None
    """The expected drop of the loss for each new parameter, or None if there is no loss."""


def rank(
    edit: Edit, places: Mapping[str, Place], batches: Batches, loss: Loss | None, starts: int
) -> dict[str, Candidate]:
    """Each place's best of several random `starts`: the highest rate first, else the cheapest."""
    if loss is not None and (batches is None or not callable(loss)):
        raise GrowrlError("Ranking layers needs batches and a function loss(net, batch).")
    net, data = edit.net, draw(edit.net, batches, calls=2) if loss else []
    costs, found = {name: place.cost(place.amounts[-1]) for name, place in places.items()}, {}
    for name, place in places.items():
        seeds = [draw_seed(edit.generator) for _ in range(starts if loss else 1)]
        best, rate = seeds[0], None
        if loss is not None:
            best = max(seeds, key=lambda seed: _measure(net, place, seed, data, loss, False))
            rate = _measure(net, place, best, data, loss, True) / max(costs[name], 1)
        found[name] = Candidate(place, best, rate)
    ranked = dict(sorted(found.items(), key=lambda item: (-(item[1].rate or 0), costs[item[0]])))
    if loss is not None:
        edit.details["gain_per_parameter"] = {name: best.rate for name, best in ranked.items()}
    return ranked


def take(
    edit: Edit, ranked: Mapping[str, Candidate], limit: int | None, named: bool
) -> dict[str, int]:
    """Grow the places in their order, up to `limit` parameters, and return each one's amount.

    Unless the caller has `named` them, places far below the rate of the first do not grow.
    """
    taken: dict[str, int] = {}
    least_rate = -math.inf
    for name, (place, seed, rate) in ranked.items():
        amounts = place.amounts
        if limit is not None:
            room = limit - count_parameters(edit.net)
            amounts = amounts[: bisect_right(amounts, room, key=place.cost)]
        if amounts and (named or rate is None or rate > least_rate):
            least_rate = least_rate if taken else _WORTHWHILE * (rate or 0)
            place.grow(edit, seed, amounts[-1])
            taken[name] = amounts[-1]
    if not taken:
        cheapest = min(place.cost(place.amounts[0]) for place, _, _ in ranked.values())
        raise NoRoomError(count_parameters(edit.net) + cheapest, limit or 0)
    return taken


def _measure(
    net: nn.Module, place: Place, seed: int, data: Sequence[Any], loss: Loss, search: bool
) -> float:
    """The squared slope of the loss along the new parameters; or, if `search`, its best drop.

    Slopes compare candidates for one place. They do not compare across layers, whose curvatures
    differ, so there the loss is measured at several steps down the slope.
    """
    with borrowed(net):
        edit = Edit(net)
        place.grow(edit, seed, place.amounts[-1])
        slope = Slope(net, edit.new_elements(), data, loss)
        return slope.best_drop(data, slope.start) if search else slope.steepness
