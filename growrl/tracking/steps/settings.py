"""The settings that every step has: when it comes, how often, and how it is judged."""

from typing import Annotated, Any, Literal

from pydantic import Field
from pydantic.fields import FieldInfo

from growrl.options import Count, Options
from growrl.plugins import choices, plugin_setting

_SHARED = {"shared": True}


def shared(default: Any, **constraints: Any) -> Any:
    """Declare a step's field that takes the schedule's setting of the same name, unless it is set.

    The `constraints` are those of pydantic's `Field`.
    """
    return Field(default, json_schema_extra=dict(_SHARED), **constraints)


def is_shared(field: FieldInfo) -> bool:
    return field.json_schema_extra == _SHARED


class StepSettings(Options):
    """Time is counted in validations."""

    trigger: Annotated[Any, *plugin_setting("trigger")] = shared(
        "plateau", description=f"What ends a phase: {choices('trigger')}."
    )
    patience: Count = shared(10, ge=1)
    """Validations without improvement that make a plateau."""
    growth_patience: Count | None = shared(None, ge=0)
    """Patience of a growth phase (none: as `patience`). 0 skips the phase: nothing is held."""
    warmup: Count = shared(2, ge=0)
    """Validations after each switch that do not count towards a plateau."""
    every: Count = shared(10, ge=1)
    """Validations between switches under the fixed trigger."""
    first: Count | None = shared(None, ge=1)
    """The validation of the first switch under the fixed trigger (none: `every`)."""
    stages: Count | None = shared(None, ge=1, le=10_000)
    """Stages over which a gradual step is spread (none: 8 for sparsify, else 1)."""
    stage_every: Count = shared(1, ge=1)
    """Validations between stages."""

    verdict: Literal["history", "twin", "lenient", "always"] = shared("history")
    """Whether a step is judged by earlier scores, by an unchanged copy (twin), or not at all.
    lenient is as twin, but undecided growth stays, and noise excuses no loss of a cut."""
    tolerance: float = shared(0.05, ge=0)
    """The share of the score before any pruning that all prunings together may lose."""
    min_gain: float = shared(0.0, ge=0)
    """The share of the score by which it must rise, beyond noise, to count as improved."""
    tries: Count = shared(2, ge=1, le=10_000)
    """Attempts at a step before the plan moves on without it."""
    repeats: Count = shared(1, ge=1, le=10_000)
    """Times that a step is applied in a row, for as long as it is kept."""
    lr_restart: float | None = shared(1.0, gt=0)
    """Learning rate after a restructuring, as a share of the initial one (none: carry on)."""
    retry_lr_factor: float = shared(0.5, gt=0, le=1)
    """Each new try multiplies the learning rate by this (and a cut goes half as deep)."""
