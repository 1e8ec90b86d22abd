"""Sizing a network to a budget. Torch is imported only to count, so that help stays quick."""

import math
from bisect import bisect_right
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any

from growrl.agents.names import NetworkName, Preprocessing, parse_network

_COSTS = {"parameters": 1, "macs": 4, "bytes": 5}  # of a weight, on average
_TUNED_AT = 1330  # 1% of the reference network


def widest(size: Callable[[int], int], budget: int) -> int:
    """The largest width whose `size` is within `budget`, or 0. Size must rise with width."""
    beyond = 1
    while size(beyond) <= budget:
        beyond *= 2
    return bisect_right(range(1, beyond), budget, key=size)


def weights_within(limits: Mapping[str, int]) -> int:
    """About as many weights as a thinned network has under `limits`, by the keys of `LIMITS`."""
    return max(1, min(limit // _COSTS[key] for key, limit in limits.items()))


def grid_shell(weights: int, places: int = 64) -> str:
    """The dense network to prune gradually down to about `weights`.

    `places` is the number of positions at which its convolution is applied. Without the bottleneck,
    each channel would add that many weights to every hidden unit.
    """
    scale = (weights / _TUNED_AT) ** (1 / 4)
    bottleneck = max(1, round(6 * scale * min(1, 64 / places) ** 0.5))
    units = max(2, round(48 * scale), math.ceil(2 * weights / places / bottleneck))
    return f"conv:{max(2, round(32 * min(scale, 1) ** 2))}-{bottleneck}x{units}"


class Sizer:
    """Sizes of policies for one environment. Of the heads, only a dueling one stays in a policy."""

    def __init__(
        self, env: str, *, dueling: bool, preprocessing: Preprocessing | None = None
    ) -> None:
        from growrl.agents.environments import dimensions, make_environment

        with closing(make_environment(env, preprocessing=preprocessing)) as environment:
            self._shape, self._dtype, self._actions = dimensions(environment)
        self._dueling = dueling
        self._counts: dict[str, int] = {}

    def parameters(self, network: Any) -> int:
        if network not in self._counts:
            from torch.nn.parameter import is_lazy

            net = self._build(network)
            if any(map(is_lazy, net.parameters())):  # Its first call gives it its shapes.
                net.eval()(self._example())
            self._counts[network] = sum(p.numel() for p in net.parameters())
        return self._counts[network]

    def counts(self, network: Any, limits: Mapping[str, int | float]) -> Mapping[str, int]:
        """`limits`, with each share of `network` turned into a count."""
        from growrl.policies.budgets import Budget
        from growrl.surgery import wrap

        return Budget({}).of(limits, wrap(self._build(network), self._example())).limits

    def _example(self) -> Any:
        import numpy as np
        import torch

        return torch.from_numpy(np.zeros((1, *self._shape), self._dtype))

    def _build(self, network: Any) -> Any:
        from growrl.agents.factory import Heads, build_network

        return build_network(network, self._shape, self._actions, 0, Heads(self._dueling))

    def fit(self, proportions: str, size: int) -> str | None:
        """The largest network of about these proportions with at most `size` parameters."""
        name = parse_network(proportions)
        if name.kind == "factory":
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
    name = replace(name, units=units, channels=scale(name.channels), bottleneck=bottleneck)
    return str(replace(name, convolutions=tuple(map(scale, name.convolutions))))
