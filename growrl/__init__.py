"""Grow and compress reinforcement-learning networks while they train.

The names in `__all__` are the public interface. They load on first use, so that `growrl --help`
and `growrl.runtime` work without importing torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from growrl import runtime
    from growrl.compression.launch import compress
    from growrl.errors import GrowrlError, NothingToDoError, PluginError
    from growrl.policies import load
    from growrl.runs.training import train
    from growrl.studies.launch import sweep
    from growrl.studies.report.publish import report
    from growrl.studies.tuning.launch import tune
    from growrl.surgery import (
        Dendrite,
        add_dendrites,
        copy_of,
        deepen,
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
    from growrl.teachers.commands import evaluate, export
    from growrl.tracking.schedule import Schedule
    from growrl.tracking.steps.base import LayerStep, Step
    from growrl.tracking.steps.settings import shared
    from growrl.tracking.tracker import Tracker

__version__ = "0.3.0"

__all__ = [
    "Dendrite",
    "GrowrlError",
    "LayerStep",
    "NothingToDoError",
    "PluginError",
    "Schedule",
    "Step",
    "Tracker",
    "add_dendrites",
    "compress",
    "copy_of",
    "deepen",
    "distill",
    "evaluate",
    "export",
    "load",
    "prune",
    "recycle",
    "register_layer",
    "report",
    "rewire",
    "runtime",
    "shared",
    "size",
    "sparsify",
    "sweep",
    "train",
    "tune",
    "widen",
    "wrap",
]

_HOMES = dict.fromkeys(__all__, "surgery") | {
    **dict.fromkeys(("GrowrlError", "NothingToDoError", "PluginError"), "errors"),
    "Step": "tracking.steps.base",
    "LayerStep": "tracking.steps.base",
    "shared": "tracking.steps.settings",
    "Schedule": "tracking.schedule",
    "Tracker": "tracking.tracker",
    "export": "teachers.commands",
    "load": "policies",
    "compress": "compression.launch",
    "evaluate": "teachers.commands",
    "report": "studies.report.publish",
    "sweep": "studies.launch",
    "train": "runs.training",
    "tune": "studies.tuning.launch",
}


def __getattr__(name: str) -> Any:
    if name in ("runtime", "surgery"):
        return import_module(f"growrl.{name}")
    if name in _HOMES:
        return getattr(import_module(f"growrl.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'growrl' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
