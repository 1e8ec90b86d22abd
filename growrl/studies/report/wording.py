"""How the report writes numbers."""

from collections.abc import Iterable

from growrl.studies.intervals import UNBOUNDED, Estimate


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.2f}"


def estimate(found: Estimate) -> str:
    """As in `0.93 [0.88, 0.99]`."""

    def bounded(value: float) -> str:
        if abs(value) < UNBOUNDED / 1000:
            return number(value)
        return "\N{INFINITY}" if value > 0 else "-\N{INFINITY}"

    if found.low is None or found.high is None:
        return bounded(found.value)
    return f"{bounded(found.value)} [{bounded(found.low)}, {bounded(found.high)}]"


def span(counts: Iterable[int]) -> str:
    """`5`, or `3 to 5`."""
    ordered = sorted(set(counts))
    return f"{ordered[0]:,}" if len(ordered) == 1 else f"{ordered[0]:,} to {ordered[-1]:,}"


def share(value: float) -> str:
    return f"{value:.1%}" if value < 0.995 else f"{value:.0%}"


def seed_list(seeds: Iterable[int]) -> str:
    """As in `0-4, 7`."""
    stretches: list[list[int]] = []
    for seed in sorted(set(seeds)):
        if stretches and stretches[-1][-1] == seed - 1:
            stretches[-1][1:] = [seed]
        else:
            stretches.append([seed])
    return ", ".join("-".join(map(str, stretch)) for stretch in stretches)
