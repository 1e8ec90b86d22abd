"""Checks on the arguments of the operations, with messages that give the range."""

import math
from collections.abc import Collection
from numbers import Integral, Real
from typing import Any

from growrl.errors import GrowrlError, unknown

_MOST = 2**63 - 1


def check_count(
    name: str, value: object, *, least: int = 1, most: int = _MOST, optional: bool = False
) -> None:
    """`value` must be a whole number from `least` to `most`."""
    number = int(value) if isinstance(value, Integral) and not isinstance(value, bool) else math.nan
    if not (least <= number <= most or (optional and value is None)):
        end = f"to {most:,}" if most < _MOST or number > most else "up"
        raise GrowrlError(f"{name} must be a whole number from {least} {end}, not {_shown(value)}.")


def check_number(name: str, value: object, *, zero: bool = False, below: float = 1e38) -> None:
    """`value` must be above 0, or 0 itself if `zero`, and less than `below`."""
    number: Any = value if isinstance(value, Real) and not isinstance(value, bool) else math.nan
    if not (0 < number < below or (zero and number == 0)):
        start = "at least 0" if zero else "above 0"
        end = f" and below {below:g}" if below <= 1 or number >= below else ""
        raise GrowrlError(f"{name} must be a number {start}{end}, not {_shown(value)}.")


def _shown(value: object) -> str:
    """Python refuses to print a number of thousands of digits."""
    return "so large a one" if isinstance(value, int) and abs(value) > 1e30 else f"{value!r:.60}"


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    """`value` must be one of `choices`."""
    if not isinstance(value, str) or value not in choices:
        raise unknown(name, str(value), choices)


def check_loss(purpose: str, batches: object, loss: object) -> None:
    """`purpose` needs both batches and a loss."""
    if batches is None or not callable(loss):
        raise GrowrlError(f"{purpose} needs batches and a function loss(net, batch). Pass both.")
