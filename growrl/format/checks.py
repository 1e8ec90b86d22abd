"""The limits on a policy, and the checks that untrusted JSON passes before anything is built."""

import math
from typing import Any, TypeVar

from growrl.errors import GrowrlError

MAX_HEADER_BYTES = 2**22
MAX_ELEMENTS = 2**28
"""Numbers in all tensors together, once sparse ones are expanded: 1 GiB as float32."""
MAX_ACTIVATIONS = 2**26
"""Numbers that one observation produces in the whole graph, convolution patches included."""
MAX_NODES = 10_000
MAX_RANK = 8

Shape = tuple[int, ...]
T = TypeVar("T")


class FormatError(GrowrlError):
    """A part of a policy breaks the format. The message is a clause; the reader adds the file."""


def require(condition: object, problem: str) -> None:
    if not condition:
        raise FormatError(problem)


def typed(value: object, kind: type[T], what: str) -> T:
    """`value`, if it is exactly of the JSON type `kind`: True is no integer here."""
    if type(value) is not kind:
        raise FormatError(f"{what} is not of type {kind.__name__}")
    return value


def fields(value: object, what: str, required: set[str], optional: set[str]) -> dict[str, Any]:
    table: dict[str, Any] = typed(value, dict, what)
    for name in sorted(required - set(table)):
        raise FormatError(f"{what} lacks {name!r}")
    for name in sorted(set(table) - required - optional):
        raise FormatError(f"{what} has the unknown field {name[:40]!r}")
    return table


def integer(value: object, what: str, least: int = 0, most: int = MAX_ELEMENTS) -> int:
    number = typed(value, int, what)
    require(least <= number <= most, f"{what} is outside the limits of {least} to {most:,}")
    return number


def integers(value: object, what: str, least: int = 0) -> Shape:
    items = typed(value, list, what)
    require(len(items) <= MAX_RANK, f"{what} has more axes than the limit of {MAX_RANK}")
    return tuple(integer(item, what, least) for item in items)


def number(value: object, what: str) -> float:
    if not isinstance(value, int | float) or isinstance(value, bool) or not abs(value) < 3.4e38:
        raise FormatError(f"{what} is not a float32 number")
    return float(value)


def strings(value: object, what: str) -> tuple[str, ...]:
    return tuple(typed(item, str, what) for item in typed(value, list, what))


def within_element_limit(shapes: list[Shape]) -> None:
    require(
        all(len(shape) <= MAX_RANK for shape in shapes),
        f"a tensor has more axes than the limit of {MAX_RANK}",
    )
    # An empty axis counts as one, or it would hide absurd sizes beside it.
    total = sum(math.prod(max(size, 1) for size in shape) for shape in shapes)
    require(
        total <= MAX_ELEMENTS,
        f"its tensors are over the limit of {MAX_ELEMENTS:,} numbers",
    )
