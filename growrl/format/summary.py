"""The table by layer that export records, so that a policy can be inspected without its class."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from growrl.format import checks
from growrl.format.checks import Shape


class LayerSummary(NamedTuple):
    name: str
    kind: str
    """The name of the layer's class. It is only ever printed."""
    shape: Shape
    parameters: int
    macs: int
    left_alone: Mapping[str, Sequence[str]]
    """Each reason for which operations skip the layer, with those operations."""


def read_summary(data: object, what: str) -> LayerSummary:
    numbers, reasons = (checks.integers, checks.total, checks.total), checks.by_name(checks.strings)
    return LayerSummary(*checks.row(data, what, checks.text, checks.text, *numbers, reasons))
