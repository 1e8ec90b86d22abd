"""The table by layer that export records, so that a policy can be inspected without its class."""

from typing import Any, NamedTuple

from growrl.format import checks
from growrl.format.checks import Shape, require


class LayerSummary(NamedTuple):
    name: str
    kind: str
    """The name of the layer's class. It is only ever printed."""
    shape: Shape
    parameters: int
    macs: int
    left_alone: dict[str, list[str]]
    """Each reason for which operations skip the layer, with those operations."""


def read_summaries(data: object) -> tuple[LayerSummary, ...]:
    what = "its table of layers"
    rows = []
    for item in checks.typed(data, list, what):
        row: list[Any] = checks.typed(item, list, what)
        require(len(row) == len(LayerSummary._fields), f"{what} has a row of another length")
        name, kind = checks.strings(row[:2], what)
        parameters, macs = (checks.integer(count, what, 0, 2**62) for count in row[3:5])
        reasons = checks.typed(row[5], dict, what)
        left_alone = {reason: list(checks.strings(reasons[reason], what)) for reason in reasons}
        shape = checks.integers(row[2], what)
        rows.append(LayerSummary(name, kind, shape, parameters, macs, left_alone))
    return tuple(rows)
