"""What to do to a network, when, and within which limits. Time is counted in validations."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypeVar

from pydantic import BeforeValidator, Field, PlainSerializer, PlainValidator, create_model

from growrl.errors import GrowrlError
from growrl.options import LIMITS, Count, Limit, clean_keys
from growrl.plugins import BUILT_IN, choices, find, name_of
from growrl.tracking.steps.base import Step, split_names
from growrl.tracking.steps.settings import StepSettings, is_shared

SomeStep = TypeVar("SomeStep", bound=Step)

_FIELDS: dict[str, Any] = {
    key: (field.annotation, field)
    for name in BUILT_IN["step"]
    for key, field in find("step", name).model_fields.items()
}
_AnyStep = create_model("_AnyStep", __base__=StepSettings, **_FIELDS)
if TYPE_CHECKING:
    StepDefaults = StepSettings
else:
    # A schedule has each shared setting of the built-in steps, as the default for all of its plan.
    _SHARED = {key: pair for key, pair in _FIELDS.items() if is_shared(pair[1])}
    StepDefaults = create_model("StepDefaults", __base__=StepSettings, **_SHARED)


def _read_step(value: Any) -> Step:
    """A step from its name or class, or from a table that has one of those under `step`."""
    if isinstance(value, Step):
        return value
    table = clean_keys(value) if isinstance(value, Mapping) else {"step": value}
    if "step" not in table:
        raise GrowrlError("a step's table must say which step it is, as in step = 'prune'")
    name = table.pop("step")
    kind = find("step", name)
    if not (isinstance(kind, type) and issubclass(kind, Step)):
        raise GrowrlError(f"{name_of(name)} is not a subclass of growrl.Step. Make it one")
    if isinstance(name, str) and "<" in name_of(kind):
        raise GrowrlError(f"{name} is made inside a function. Define it at its module's top level")
    others = {key: table.pop(key) for key in _FIELDS if key in table.keys() - kind.model_fields}
    step = kind.model_validate(table)
    # Another step's settings are refused only before a new run, so that stored plans still open.
    step._unused = _AnyStep.model_validate(others).model_dump(mode="json", include=set(others))
    return step


_Planned = Annotated[
    Step, PlainValidator(_read_step), PlainSerializer(lambda step, info: step.as_table(info.mode))
]


class Schedule(StepDefaults):
    """A plan of restructurings, their triggers, how they are judged, and the limits on size.

    A step of `plan` is a `Step`, a name, or a table such as `{"step": "prune", "stages": 4}`.
    """

    plan: Annotated[tuple[_Planned, ...], BeforeValidator(split_names)] = Field(
        (_read_step("dendrites"), _read_step("prune")),
        max_length=1000,
        description=f"The steps, in order: {choices('step')}.",
    )
    periodic: Annotated[tuple[_Planned, ...], BeforeValidator(split_names)] = Field(
        (),
        max_length=1000,
        description="Steps that are applied again and again between validations, with no verdict.",
    )
    periodic_from: float = Field(default=0.0, ge=0, lt=1)
    """The share of training at which the periodic steps begin."""
    periodic_until: float = Field(default=0.8, gt=0, le=1)
    """The share of training at which they end. A periodic cut meets the target then."""
    sparse_start: bool = False
    """Mask the untrained network down to `target_parameters` before its first update."""
    mode: Literal["max", "min"] = "max"
    """Whether a higher or a lower score is better."""
    window: Count = Field(default=7, ge=1, le=10_000)
    """Validations averaged into a smoothed score."""
    confidence: float = Field(default=0.95, ge=0.5, lt=1)
    """How sure a verdict must be that a gain, or a loss, is not noise (one-sided)."""
    cap_phases: bool = False
    """Keep later phases no longer than the first normal phase."""

    max_parameters: Count | None = Field(default=None, ge=1)
    """Growth never takes the network past this size."""
    target_parameters: Limit | None = None
    """A binding size, or a share (5%) of the given or the recipe's network, met by the last cut."""
    target_macs: Limit | None = None
    """The same, for the multiply-adds of one action."""
    target_bytes: Limit | None = None
    """The same, for the policy's float32 file."""
    deadline: float = Field(default=0.7, gt=0, le=1)
    """The share of `budget` by which the targets are met, by force if need be."""
    budget: Count | None = Field(default=None, ge=1)
    """Validations in the whole run. With it, open-ended phases end early so that the plan fits."""
    squeeze: bool = False
    """Shorten fixed timing that does not fit the budget or the deadline, instead of refusing it."""

    if TYPE_CHECKING:
        # Type checkers would otherwise refuse the short forms, such as a list of names for `plan`.
        def __init__(self, /, **values: Any) -> None: ...

    @property
    def targets(self) -> dict[str, Any]:
        """The targets that are set, by their keys in `LIMITS`."""
        return {key: given for key in LIMITS if (given := getattr(self, f"target_{key}"))}

    @property
    def periodic_cut(self) -> bool:
        """Whether it is a periodic step, and none of the plan, that cuts to the target."""
        return bool(self.targets) and any(step.cuts for step in self.periodic)

    def settings(self, step: SomeStep) -> SomeStep:
        """`step` with every setting filled in from this schedule, where it has none of its own."""
        inherited = (type(step).model_fields.keys() - step.overrides) & vars(self).keys()
        return step.model_copy(update={key: getattr(self, key) for key in inherited})


def describe_targets(schedule: Schedule) -> str:
    return " and ".join(f"target_{key} ({count:,})" for key, count in schedule.targets.items())
