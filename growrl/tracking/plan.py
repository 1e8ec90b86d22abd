"""A schedule's plan as tasks: the units that get one snapshot and one verdict each."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from growrl.errors import UnusedSettingWarning
from growrl.plugins import label
from growrl.tracking.schedule import Schedule, StepDefaults
from growrl.tracking.steps.base import Step
from growrl.tracking.steps.prune import Prune
from growrl.tracking.steps.settings import StepSettings
from growrl.tracking.triggers import Trigger, as_trigger

_TIMING = ("trigger", "patience", "warmup", "every")


@dataclass(frozen=True)
class Task:
    """One step with all its settings filled in."""

    step: Step
    trigger: Trigger
    first: int | None
    """The validation that it waits for, if its trigger goes by `first`."""
    follows: bool
    """It has the timing of the task before, so the trigger that ends that one starts this one."""
    sequel: Step | None = None
    """A step that completes this cut, such as a distillation."""
    binding: bool = False
    """It is the cut to the schedule's targets."""

    @property
    def name(self) -> str:
        return label(self.step.step)

    @property
    def steps(self) -> list[Step]:
        return [self.step, self.sequel] if self.sequel else [self.step]

    @property
    def holds(self) -> bool:
        """Whether a growth phase follows it."""
        return self.step.growth and self.step.growth_patience != 0

    @property
    def stages(self) -> int:
        step = self.step
        return (step.uses("stages") and (step.stages or step.default_stages)) or 1

    @property
    def repeats(self) -> int:
        return 1 if self.binding or self.step.replaces else self.step.repeats


def make_tasks(
    schedule: Schedule, fits_after: Callable[[Step], bool], upkeep: Sequence[Step] = ()
) -> tuple[Task, ...]:
    """`fits_after` says whether a step that replaces the network leaves it within the targets.

    `upkeep` has the steps outside the plan, which take the schedule's settings too.
    """
    steps, binding = _with_binding_cut(schedule, fits_after)
    tasks: list[Task] = []
    for index, given in enumerate(steps):
        step, last = schedule.settings(given), tasks[-1] if tasks else None
        trigger, own_timing = as_trigger(step.trigger), given.overrides & {*_TIMING, "first"}
        if last and last.step.cuts and not last.sequel and step.completes_cut and not own_timing:
            tasks[-1] = replace(last, sequel=step)
            continue
        for key in sorted(own_timing & {"every", "first"} - set(trigger.reads)):
            _warn(f"The {label(step.step)} step's trigger, {label(step.trigger)}, ignores `{key}`.")
        waits = "first" in trigger.reads and (last is None or "first" in own_timing)
        first = step.first if waits else None
        same = last is not None and all(getattr(step, k) == getattr(last.step, k) for k in _TIMING)
        tasks.append(Task(step, trigger, first, same and first is None, binding=index == binding))
    for key in sorted(StepDefaults.model_fields.keys() - StepSettings.model_fields.keys()):
        changed = getattr(schedule, key) != StepDefaults.model_fields[key].default
        if changed and steps and not any(step.uses(key) for step in [*steps, *upkeep]):
            _warn(f"No step of the plan uses the schedule's `{key}`.")
    return tuple(tasks)


def last_cut(steps: Sequence[Step]) -> int:
    """The place of the last step that sets the network's size, or -1."""
    return max((at for at, step in enumerate(steps) if step.cuts or step.replaces), default=-1)


def _with_binding_cut(
    schedule: Schedule, fits_after: Callable[[Step], bool]
) -> tuple[list[Step], int | None]:
    """The steps and the place of the one that meets the target, added if the plan has none."""
    steps, cut = list(schedule.plan), last_cut(schedule.plan)
    if not schedule.targets:
        return steps, None
    if cut >= 0 and (steps[cut].cuts or fits_after(schedule.settings(steps[cut]))):
        return steps, cut
    place = len(steps) - bool(steps and steps[-1].completes_cut)
    steps.insert(place, Prune())
    return steps, place


def _warn(message: str) -> None:
    warnings.warn(message, UnusedSettingWarning, stacklevel=5)
