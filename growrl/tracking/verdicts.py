"""Whether a restructuring stays, with the reason in the user's own units."""

import math
from collections.abc import Sequence
from statistics import NormalDist, fmean, variance
from typing import NamedTuple

from growrl.tracking.schedule import Schedule
from growrl.tracking.scores import History, Level, Score, exceeds, standard_error
from growrl.tracking.steps.base import Step


class Verdict(NamedTuple):
    keep: bool
    reason: str
    difference: float | None = None
    """By how much the step has made the score better."""
    margin: float | None = None
    """What the difference had to exceed."""
    undecided: bool = False
    """Growth stays although it has not shown a gain, since it may still bring one."""


def judge_growth(before: Level, after: Level, step: Step, schedule: Schedule) -> Verdict:
    """Growth costs parameters, so it has to show a gain."""
    needed = max(_noise(before, after, schedule), step.min_gain * abs(before.value))
    keep = exceeds(after.value, before.value + needed)
    outcome = "better by more than" if keep else "not better by more than"
    reason = f"{change(before, after, schedule)}: {outcome} the {needed:.3g} required"
    return Verdict(keep, reason, after.value - before.value, needed)


def judge_cut(before: Level, after: Level, uncut: Level, step: Step, schedule: Schedule) -> Verdict:
    """A cut stays unless it shows a loss. `uncut` is the level before the first kept cut."""
    bar = uncut if uncut.value > before.value else before
    tolerated, noise = step.tolerance * abs(uncut.value), _noise(bar, after, schedule)
    story = change(before, after, schedule)
    if not exceeds(before.value, after.value):
        return Verdict(True, f"{story}: no loss", after.value - before.value, -tolerated - noise)
    keep = not exceeds(bar.value - tolerated - noise, after.value)
    return Verdict(
        keep,
        f"{story}: a loss of {bar.value - after.value:.3g}"
        f"{'' if bar is before else ' since before the first cut'}, "
        f"{'within' if keep else 'beyond'} the tolerance of {tolerated:.3g} "
        f"plus {noise:.3g} for noise",
        after.value - bar.value,
        -tolerated - noise,
    )


def judge_by_twin(leads: Sequence[Score], twin: History, step: Step, schedule: Schedule) -> Verdict:
    """`leads` say by how much the network beat its twin at each validation of the trial."""
    late = leads[len(leads) // 4 :]
    means = [lead.mean for lead in late]
    scatter = max(fmean(lead.variance or 0 for lead in late), variance(means) if means[1:] else 0)
    noise = NormalDist().inv_cdf(schedule.confidence) * math.sqrt(scatter / len(late))
    lead, level = fmean(means), fmean(score.mean for score in twin.recent[-len(late) :])
    scale = abs(level)
    worthwhile = step.min_gain * scale
    excused = step.tolerance * scale + (0 if step.verdict == "lenient" else noise)
    margin = max(noise, worthwhile) if step.growth else -excused
    keep = exceeds(lead, margin) if step.growth else not exceeds(margin, lead)
    finding, undecided = f"where {margin:.3g} is required", False
    if step.verdict == "lenient" and step.growth and not keep:
        # While the twin still improves, experience limits both, and a trial says little of what
        # the growth will be worth later. So only harm then speaks against it.
        earlier = [score.mean for score in twin.recent[-2 * len(late) : -len(late)]]
        improves = not earlier or exceeds(level, fmean(earlier) + worthwhile)
        keep = undecided = not exceeds(0 if improves else worthwhile, lead + noise)
        shown = "harm" if improves else f"that no gain of {worthwhile:.3g} is to be had"
        finding = f"give or take {noise:.3g}, shows {'neither gain nor harm' if keep else shown}"
    reason = (
        f"it scores {oriented(level + lead, schedule):.4g} and its twin "
        f"{oriented(level, schedule):.4g}: a lead of {lead:.3g}, {finding}"
    )
    reason += "; the growth stays" if undecided else "" if keep else "; the twin takes over"
    return Verdict(keep, reason, lead, margin, undecided)


def change(before: Level, after: Level, schedule: Schedule) -> str:
    old, new = (oriented(level.value, schedule) for level in (before, after))
    return f"the score went from {old:.4g} to {new:.4g}"


def oriented(value: float, schedule: Schedule) -> float:
    """Turn the user's score into one where higher is better, or back."""
    return value if schedule.mode == "max" else 0.0 - value


def _noise(one: Level, other: Level, schedule: Schedule) -> float:
    return NormalDist().inv_cdf(schedule.confidence) * standard_error(one, other)
