"""Sizing a network to a budget. Torch is imported only to count, so that help stays quick."""

from bisect import bisect_right
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any

from growrl.agents.names import NetworkName, Preprocessing, parse_network


def widest(size: Callable[[int], int], budget: int) -> int:
    """The largest width whose `size` is within `budget`, or 0. Size must rise with width."""
    beyond = 1
    while size(beyond) <= budget:
        beyond *= 2
    return bisect_right(range(1, beyond), budget, key=size)


class Sizer:
    """Sizes of policies for one environment. Of the heads, only a dueling one stays in a policy."""

    def __init__(
        self, env: str, *, dueling: bool, preprocessing: Preprocessing | None = None
    ) -> None:
        from growrl.agents.environments import dimensions, make_environment

        with closing(make_environment(env, preprocessing=preprocessing)) as environment:
            self._shape, _, self._actions = dimensions(environment)
        self._dueling = dueling
        self._counts: dict[str, int] = {}

    def parameters(self, network: Any) -> int:
        from growrl.agents.factory import Heads, build_network

        if network not in self._counts:
            net = build_network(network, self._shape, self._actions, 0, Heads(self._dueling))
            self._counts[network] = sum(weight.numel() for weight in net.parameters())
        return self._counts[network]

    def fit(self, proportions: str, size: int) -> str | None:
        """The largest network of about these proportions with at most `size` parameters."""
        name = parse_network(proportions)
        if name.kind not in ("conv", "mlp"):
            return None
        last = name.units[-1]
        units = widest(lambda n: self.parameters(_scaled(name, n / last, n)), size)
        if not units:
            return None
        # Channels come in coarse steps, so the last layer takes up what they leave.
        ending_in = partial(_scaled, name, units / last)
        return ending_in(widest(lambda n: self.parameters(ending_in(n)), size))


def _scaled(name: NetworkName, factor: float, last: int) -> str:
    """`name` with a `last` layer of that width, and its other widths times `factor`."""

    def scale(width: int) -> int:
        return width and max(1, round(width * factor))

    units, bottleneck = (*map(scale, name.units[:-1]), last), scale(name.bottleneck or 0)
    return str(replace(name, units=units, channels=scale(name.channels), bottleneck=bottleneck))
