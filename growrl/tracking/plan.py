"""A schedule's plan as tasks: the units that get one snapshot and one verdict each."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from growrl.tracking.schedule import Schedule, Step

GROWING = frozenset({"dendrites", "widen"})
CUTTING = frozenset({"prune", "sparsify"})
_TIMING = ("trigger", "patience", "warmup", "every")
_SPARSIFY_STAGES = 8


@dataclass(frozen=True)
class Task:
    """One step with all its settings filled in."""

    step: Step
    first: int | None
    """The validation that it waits for, under the fixed trigger."""
    follows: bool
    """It has the timing of the task before, so the trigger that ends that one starts this one."""
    lesson: Step | None = None
    """A distill step that completes this cut."""
    binding: bool = False
    """It is the cut to `target_parameters`."""

    @property
    def name(self) -> str:
        return self.step.step

    @property
    def grows(self) -> bool:
        return self.name in GROWING

    @property
    def holds(self) -> bool:
        """Whether a growth phase follows it."""
        return self.grows and self.step.growth_patience != 0

    @property
    def stages(self) -> int:
        if self.grows or self.name == "distill":
            return 1
        return self.step.stages or (_SPARSIFY_STAGES if self.name == "sparsify" else 1)

    @property
    def repeats(self) -> int:
        return 1 if self.binding or self.step.network else self.step.repeats


def make_tasks(schedule: Schedule, student_sizes: Mapping[str, int]) -> tuple[Task, ...]:
    """`student_sizes` has the parameter count of each `network` that the plan names."""
    steps, binding = _with_binding_cut(schedule, student_sizes)
    tasks: list[Task] = []
    for index, given in enumerate(steps):
        step, last = schedule.settings(given), tasks[-1] if tasks else None
        first = step.first if last is None or "first" in given.model_fields_set else None
        first = first if step.trigger == "fixed" else None
        own_timing = given.model_fields_set & {*_TIMING, "first"}
        teaches = step.step == "distill" and step.network is None and not own_timing
        if last and teaches and last.name in CUTTING and last.lesson is None:
            tasks[-1] = replace(last, lesson=step)
            continue
        same = last is not None and all(getattr(step, k) == getattr(last.step, k) for k in _TIMING)
        tasks.append(Task(step, first, same and first is None, binding=index == binding))
    return tuple(tasks)


def _with_binding_cut(
    schedule: Schedule, student_sizes: Mapping[str, int]
) -> tuple[list[Step], int | None]:
    """The steps and the place of the one that meets the target, added if the plan has none."""
    steps, target = list(schedule.plan), schedule.target_parameters
    if target is None:
        return steps, None
    cuts = [index for index, step in enumerate(steps) if step.step in CUTTING or step.network]
    if cuts:
        student = steps[cuts[-1]].network
        if student is None or student_sizes[student] <= target:
            return steps, cuts[-1]
    place = len(steps)
    if steps and steps[-1].step == "distill" and steps[-1].network is None:
        place -= 1
    steps.insert(place, Step(step="prune"))
    return steps, place
