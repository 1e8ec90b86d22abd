"""Counting a named network's parameters, and scaling its widths to a given count."""

from bisect import bisect_right
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace

from growrl.agents.names import NetworkName, parse_network


class Sizer:
    """Sizes of policies for one environment. Of the heads, only a dueling one stays in a policy."""

    def __init__(self, env: str, *, dueling: bool) -> None:
        from growrl.agents.environments import dimensions, make_environment

        with closing(make_environment(env)) as environment:
            self._shape, _, self._actions = dimensions(environment)
        self._dueling = dueling
        self._counts: dict[str, int] = {}

    def parameters(self, network: str) -> int:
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
        scaled = self._largest(lambda units: _scaled(name, units / name.units[-1]), size)
        if scaled is None:
            return None
        # Channels come in coarse steps, so the last layer takes up what they leave.
        return str(self._largest(lambda n: replace(scaled, units=(*scaled.units[:-1], n)), size))

    def _largest(self, widened: Callable[[int], NetworkName], size: int) -> NetworkName | None:
        def count(units: int) -> int:
            return self.parameters(str(widened(units)))

        beyond = 1
        while count(beyond) <= size:
            beyond *= 2
        units = bisect_right(range(1, beyond), size, key=count)
        return widened(units) if units else None


def _scaled(name: NetworkName, factor: float) -> NetworkName:
    def scale(width: int) -> int:
        return width and max(1, round(width * factor))

    return replace(
        name,
        units=tuple(map(scale, name.units)),
        channels=scale(name.channels),
        bottleneck=name.bottleneck and scale(name.bottleneck),
    )
