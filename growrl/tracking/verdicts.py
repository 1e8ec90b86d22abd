"""Whether a restructuring stays, with the reason in the user's own units."""

from statistics import NormalDist
from typing import NamedTuple

from growrl.tracking.schedule import Schedule
from growrl.tracking.scores import Level, exceeds, standard_error
from growrl.tracking.steps.base import Step


class Verdict(NamedTuple):
    keep: bool
    reason: str


def judge_growth(before: Level, after: Level, step: Step, schedule: Schedule) -> Verdict:
    """Growth costs parameters, so it has to show a gain."""
    needed = max(_noise(before, after, schedule), step.min_gain * abs(before.value))
    keep = exceeds(after.value, before.value + needed)
    outcome = "better by more than" if keep else "not better by more than"
    return Verdict(keep, f"{change(before, after, schedule)}: {outcome} the {needed:.3g} required")


def judge_cut(before: Level, after: Level, uncut: Level, step: Step, schedule: Schedule) -> Verdict:
    """A cut stays unless it shows a loss. `uncut` is the level before the first kept cut."""
    bar = uncut if uncut.value > before.value else before
    tolerated, noise = step.tolerance * abs(uncut.value), _noise(bar, after, schedule)
    story = change(before, after, schedule)
    if not exceeds(before.value, after.value):
        return Verdict(True, f"{story}: no loss")
    keep = not exceeds(bar.value - tolerated - noise, after.value)
    return Verdict(
        keep,
        f"{story}: a loss of {bar.value - after.value:.3g}"
        f"{'' if bar is before else ' since before the first cut'}, "
        f"{'within' if keep else 'beyond'} the tolerance of {tolerated:.3g} "
        f"plus {noise:.3g} for noise",
    )


def change(before: Level, after: Level, schedule: Schedule) -> str:
    old, new = (oriented(level.value, schedule) for level in (before, after))
    return f"the score went from {old:.4g} to {new:.4g}"


def oriented(value: float, schedule: Schedule) -> float:
    """Turn the user's score into one where higher is better, or back."""
    return value if schedule.mode == "max" else 0.0 - value


def _noise(one: Level, other: Level, schedule: Schedule) -> float:
    return NormalDist().inv_cdf(schedule.confidence) * standard_error(one, other)
