"""Criteria: functions from `Units` to one score a unit. The lowest go first, -inf before all."""

from collections.abc import Callable
from typing import Any, TypeVar

Criterion = Callable[[Any], Any]
_Function = TypeVar("_Function", bound=Criterion)


def needs(*supplies: str) -> Callable[[_Function], _Function]:
    """Set a criterion's `needs`, so that a tracker that lacks them is refused at once."""

    def mark(criterion: _Function) -> _Function:
        vars(criterion)["needs"] = supplies
        return criterion

    return mark
