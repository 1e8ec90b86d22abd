"""Checks on the arguments of the operations, with messages that give the range."""

import math
from collections.abc import Collection
from numbers import Integral, Real

from growrl.errors import GrowrlError, unknown


def check_count(
    name: str, value: object, *, least: int = 1, most: float = math.inf, optional: bool = False
) -> None:
    """`value` must be a whole number from `least` to `most`."""
    number = int(value) if isinstance(value, Integral) and not isinstance(value, bool) else math.nan
    if not (least <= number <= most or (optional and value is None)):
        end = f"to {most:,}" if most < math.inf else "up"
        raise GrowrlError(f"{name} must be a whole number from {least} {end}, not {value!r}.")


def check_number(name: str, value: object, *, zero: bool = False, below: float = math.inf) -> None:
    """`value` must be above 0, or 0 itself if `zero`, and less than `below`."""
    number = float(value) if isinstance(value, Real) and not isinstance(value, bool) else math.nan
    if not (0 < number < below or (zero and number == 0)):
        start = "at least 0" if zero else "above 0"
        end = f" and below {below:g}" if below < math.inf else ""
        raise GrowrlError(f"{name} must be a number {start}{end}, not {value!r}.")


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    """`value` must be one of `choices`."""
    if not isinstance(value, str) or value not in choices:
        raise unknown(name, str(value), choices)


def check_loss(purpose: str, batches: object, loss: object) -> None:
    """`purpose` needs both batches and a loss."""
    if batches is None or not callable(loss):
        raise GrowrlError(f"{purpose} needs batches and a function loss(net, batch). Pass both.")
