"""What to do to a network, when, and within which limits. Time is counted in validations."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self, get_args

from pydantic import (
    BeforeValidator,
    Field,
    SerializerFunctionWrapHandler,
    model_serializer,
    model_validator,
)

from growrl.errors import unknown
from growrl.options import Count, Options, clean_key

StepName = Literal["dendrites", "widen", "prune", "sparsify", "rewire", "recycle", "distill"]
STEP_NAMES: tuple[StepName, ...] = get_args(StepName)


def _split_names(value: Any) -> Any:
    """Read "a, b" as two names, and one table as a list of one."""
    if isinstance(value, str):
        return [name.strip() for name in value.split(",") if name.strip()]
    return [value] if isinstance(value, Mapping | Options) else value


class StepSettings(Options):
    """The settings that a schedule gives to every step, and that one step's table may override."""

    trigger: Literal["plateau", "fixed", "never"] = "plateau"
    """What ends a phase: no more improvement, a count of validations, or only `force=True`."""
    patience: Count = Field(default=10, ge=1)
    """Validations without improvement that make a plateau."""
    growth_patience: Count | None = Field(default=None, ge=0)
    """Patience of a growth phase (none: as `patience`). 0 skips the phase: nothing is held."""
    warmup: Count = Field(default=2, ge=0)
    """Validations after each switch that do not count towards a plateau."""
    every: Count = Field(default=10, ge=1)
    """Validations between switches under the fixed trigger."""
    first: Count | None = Field(default=None, ge=1)
    """The validation of the first switch under the fixed trigger (none: `every`)."""

    tolerance: float = Field(default=0.05, ge=0)
    """The share of the score before any pruning that all prunings together may lose."""
    min_gain: float = Field(default=0.0, ge=0)
    """The share of the score by which it must rise, beyond noise, to count as improved."""
    tries: Count = Field(default=2, ge=1)
    """Attempts at a step before the plan moves on without it."""
    repeats: Count = Field(default=1, ge=1)
    """Times that a step is applied in a row, for as long as it is kept."""
    lr_restart: float | None = Field(default=1.0, gt=0)
    """Learning rate after a restructuring, as a share of the initial one (none: carry on)."""
    retry_lr_factor: float = Field(default=0.5, gt=0, le=1)
    """Each new try multiplies the learning rate by this (and a cut goes half as deep)."""

    layers: Annotated[tuple[str, ...] | None, BeforeValidator(_split_names)] = None
    """The layers to change, by name (none: chosen automatically)."""
    placement: Literal["best", "all"] = "best"
    """Grow where a loss shows the most gain per parameter, or all layers from a random start."""
    candidates: Count = Field(default=4, ge=1, le=256)
    """Random starts tried for new dendrites or units; the best is used (needs a loss)."""
    activation: Literal["sigmoid", "tanh", "relu", "softsign"] = "tanh"
    """The nonlinearity of new dendrites."""
    units: Count | None = Field(default=None, ge=1)
    """New units or channels in a widened layer (none: a quarter more)."""

    prune_ratio: float = Field(default=0.5, gt=0, lt=1)
    """The share of units that a prune step removes, unless it cuts to `target_parameters`."""
    criterion: Literal["magnitude", "taylor", "activation"] = "magnitude"
    """How units are ranked for pruning; activation needs batches, taylor also a loss."""
    prune_what: Literal["units", "dendrites"] = "units"
    """Whether a prune step removes units and channels, or whole dendrites."""
    sparsity: float = Field(default=0.9, gt=0, lt=1)
    """The share of weights that a sparsify step masks, unless it cuts to `target_parameters`."""
    spread: Literal["erk", "uniform"] = "erk"
    """Whether a sparsify step leaves small layers denser, or masks the same share of each."""
    stages: Count | None = Field(default=None, ge=1, le=10_000)
    """Instalments of a prune, sparsify, rewire or recycle step (none: sparsify 8, others 1)."""
    stage_every: Count = Field(default=1, ge=1)
    """Validations between instalments."""
    rewire_ratio: float = Field(default=0.1, gt=0, lt=1)
    """The share of a sparse layer's weights that rewiring moves."""
    dormant_threshold: float = Field(default=0.025, ge=0, lt=1)
    """A unit is recycled when its mean activity is at most this share of its layer's mean."""

    distill_steps: Count = Field(default=4000, ge=1)
    """Gradient steps of distillation."""
    distill_states: Count = Field(default=50_000, ge=1)
    """States drawn from `batches` to teach on."""
    distill_lr: float | None = Field(default=None, gt=0)
    """The peak learning rate of distillation (none: chosen to suit the student)."""
    distill_value_weight: float = Field(default=0.1, ge=0)
    """How much of a student goes to the state's value, which Q-learning needs, not the policy."""
    temperature: float = Field(default=0.02, gt=0)
    """The teacher's values are divided by this before the softmax."""


class Step(StepSettings):
    """One step of a plan. Only the settings that it was given override the schedule's."""

    step: StepName
    """The operation."""
    network: str | None = None
    """For distill: the fresh student's name, which the tracker's `student` function builds."""

    @model_validator(mode="after")
    def _check_network(self) -> Self:
        if self.network is not None and self.step != "distill":
            raise ValueError(f"only a distill step takes `network`. Remove it from {self.step}")
        return self

    @model_serializer(mode="wrap")
    def _only_overrides(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """Defaults written out would come back as overrides."""
        given = {key: value for key, value in dump(self).items() if key in self.model_fields_set}
        return {"step": self.step, **given}


def _read_step(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    if clean_key(value) not in STEP_NAMES:
        raise unknown("step", value, STEP_NAMES)
    return {"step": value}


Plan = Annotated[
    tuple[Annotated[Step, BeforeValidator(_read_step)], ...], BeforeValidator(_split_names)
]


class Schedule(StepSettings):
    """A plan of restructurings, their triggers, how they are judged, and the limits on size.

    A step of `plan` is a name, or a table such as `{"step": "prune", "prune_ratio": 0.3}`.
    """

    plan: Plan = (Step(step="dendrites"), Step(step="prune"))
    """The steps, in order: dendrites, widen, prune, sparsify, rewire, recycle, distill."""
    mode: Literal["max", "min"] = "max"
    """Whether a higher or a lower score is better."""
    window: Count = Field(default=7, ge=1, le=10_000)
    """Validations averaged into a smoothed score."""
    confidence: float = Field(default=0.95, ge=0.5, lt=1)
    """How sure a verdict must be that a gain, or a loss, is not noise (one-sided)."""
    cap_phases: bool = False
    """Keep later phases no longer than the first normal phase."""

    max_dendrites: Count = Field(default=4, ge=0)
    """The most dendrites on one layer."""
    max_parameters: Count | None = Field(default=None, ge=1)
    """Growth never takes the network past this size."""
    target_parameters: Count | None = Field(default=None, ge=1)
    """A binding size: the plan's last cut goes down to it and is never rolled back."""
    deadline: float = Field(default=0.7, gt=0, le=1)
    """The share of `budget` by which `target_parameters` is met, by force if need be."""
    budget: Count | None = Field(default=None, ge=1)
    """Validations in the whole run. With it, phases are cut short so that the plan fits."""

    if TYPE_CHECKING:
        # Type checkers would otherwise refuse the short forms, such as a list of names for `plan`.
        def __init__(self, /, **values: Any) -> None: ...

    def settings(self, step: Step) -> Step:
        """`step` with every setting filled in from this schedule, where it has none of its own."""
        inherited = set(StepSettings.model_fields) - step.model_fields_set
        return Step(**{key: getattr(self, key) for key in inherited}, **step.model_dump())
