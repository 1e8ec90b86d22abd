"""What export records so that a policy can be inspected without its class: layers and test."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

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


def describe_test(info: Mapping[str, Any]) -> str | None:
    """`info` is the exporter's own data, so any part of it may be missing or of another type."""
    try:
        test = info["test"]
        score, sem = f"{test['return_mean']:.2f}", test.get("return_sem")
        score += "" if sem is None else f" +/- {sem:.2f}"
    except (KeyError, TypeError, ValueError, OverflowError):
        return None
    score += f" over {test['episodes']} episodes" if "episodes" in test else ""
    return score + (f" at epsilon {test['epsilon']}" if "epsilon" in test else "")


def describe_frames(info: Mapping[str, Any]) -> str | None:
    """How an Atari policy's observations are made from the screen."""
    if "preprocessing" not in info:
        return None
    skip = info.get("frame_skip", "the usual")
    return (
        f"{info['preprocessing']}, with {skip} emulator frames to an action: the last four grey "
        "screens, oldest first, averaged down (on Pong, from rows 34 to 193)"
    )
