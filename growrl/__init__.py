"""Grow and compress reinforcement-learning networks while they train.

The names in `__all__` are the public interface. They load on first use, so that `growrl --help`
and `growrl.runtime` work without importing torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from growrl import runtime
    from growrl.errors import GrowrlError
    from growrl.policies import export, load
    from growrl.surgery import (
        add_dendrites,
        distill,
        prune,
        recycle,
        register_layer,
        rewire,
        size,
        sparsify,
        widen,
        wrap,
    )
    from growrl.tracking.schedule import Schedule
    from growrl.tracking.tracker import Tracker

__version__ = "0.1.0"

__all__ = [
    "GrowrlError",
    "Schedule",
    "Tracker",
    "add_dendrites",
    "distill",
    "export",
    "load",
    "prune",
    "recycle",
    "register_layer",
    "rewire",
    "runtime",
    "size",
    "sparsify",
    "widen",
    "wrap",
]

_HOMES = dict.fromkeys(__all__, "surgery") | {
    "GrowrlError": "errors",
    "Schedule": "tracking.schedule",
    "Tracker": "tracking.tracker",
    "export": "policies",
    "load": "policies",
}


def __getattr__(name: str) -> Any:
    if name == "runtime":
        return import_module("growrl.runtime")
    if name in _HOMES:
        return getattr(import_module(f"growrl.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'growrl' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
