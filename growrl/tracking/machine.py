"""The phase machine: scores in, steps and decisions out. No torch and no I/O.

    waiting --trigger--> stages --> growth --> trial --trigger--> keep or roll back

Only gradual steps have several stages, and only growing ones a growth phase.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from growrl.errors import NothingToDoError, NotYetError
from growrl.plugins import label
from growrl.tracking.clock import Clock
from growrl.tracking.decisions import Decision, Event, Kind, Row
from growrl.tracking.pacing import Stage
from growrl.tracking.plan import Position, Task
from growrl.tracking.progress import Attempt, Progress
from growrl.tracking.schedule import Schedule
from growrl.tracking.scores import History, Level, Score
from growrl.tracking.verdicts import (
    Verdict,
    change,
    judge_by_twin,
    judge_cut,
    judge_growth,
    oriented,
)

if TYPE_CHECKING:
    from growrl.tracking.executor import PlanExecutor

_CHANGES = ("restructure", "switch", "rollback")
_FORCED = "forced by the caller"
_DEADLINE = "the deadline for the target has come"
_SPENT = "the budget is spent"


class PhaseMachine:
    """Takes the executor's network through the schedule's plan. All of its state is in `state`."""

    def __init__(self, schedule: Schedule, tasks: Sequence[Task], executor: "PlanExecutor") -> None:
        self.schedule, self.tasks, self.executor = schedule, tuple(tasks), executor
        self._binding = next((i for i, task in enumerate(self.tasks) if task.binding), None)
        self._reset()

    def _reset(self) -> None:
        self.state = Progress(self.schedule.squeeze, complete=not self.tasks)
        if self.tasks:
            self._pace("waiting")

    def smoothed_score(self, score: Score, *, of_twin: bool = False) -> Score:
        """What the network that has just made `score` is probably worth. Ask before `advance`."""
        state = self.state
        history = state.attempt.history if of_twin and state.attempt else state.history
        return history.smoothed(self._upward(score), self.schedule.window)

    def advance(
        self, score: Score, *, force: bool = False, twin: tuple[Score, Score] | None = None
    ) -> Event:
        """Take one validation's score, and act on it. `twin` is its score and the lead over it."""
        state = self.state
        state.validation += 1
        error = None if score.variance is None else score.variance**0.5
        size, earlier = self.executor.parameters(), len(state.decisions)
        twin_score = twin[0].mean if twin else None
        state.rows.append(Row(state.validation, score.mean, error, state.phase, size, twin_score))
        self._add(state.history, score)
        if twin and (attempt := state.attempt):
            # A copy, so that the history is as it was if this call fails and is undone.
            attempt.history = replace(attempt.history)
            self._add(attempt.history, twin[0])
            attempt.leads += (self._upward(twin[1]),)
        if not state.complete:
            self._decide(force)
        changed = any(decision.kind in _CHANGES for decision in state.decisions[earlier:])
        news, state.reported = tuple(state.decisions[state.reported :]), len(state.decisions)
        return Event(changed, state.complete, news)

    def branch_from(self, other: Progress) -> None:
        """Begin the plan anew, with the latest scores of another run as the level so far."""
        self._reset()
        self.state.history = other.history

    def changed_by_hand(self, summary: str, details: dict[str, Any], *, resized: bool) -> None:
        """Record an operation outside the plan.

        If it changed the size, the open try is kept, since its rollback would undo the operation.
        """
        state = self.state
        if resized:
            if state.attempt:
                if state.stage == "growth":
                    self.executor.release()
                unfinished = state.attempt.binding and not self.executor.meets_target()
                self._close(Verdict(True, "kept unjudged, as the network was resized by hand"))
                state.task -= unfinished
            state.history, state.since, state.ready = History(), state.validation, False
        self._record("restructure", "by hand", summary, details)
        if resized:
            self._wait()

    def end_growth(self, cause: str) -> None:
        """Go from a growth phase to the trial of what grew."""
        self.executor.release()
        self._enter("trial")
        self._record("switch", f"{cause}; all parameters train again")

    @property
    def _task(self) -> Task:
        return self.tasks[self.state.task]

    @property
    def _clock(self) -> Clock:
        return Clock(self.schedule, self.tasks[self.state.task :], self.state)

    def _upward(self, score: Score) -> Score:
        return Score(oriented(score.mean, self.schedule), score.variance)

    def _add(self, history: History, score: Score) -> None:
        schedule = self.schedule
        own, upward = schedule if self.state.complete else self._task.step, self._upward(score)
        history.add(upward, warmup=own.warmup, window=schedule.window, min_gain=own.min_gain)

    def _decide(self, force: bool) -> None:
        state, budget = self.state, self.schedule.budget
        spent = budget is not None and state.validation >= budget
        if self._clock.at_deadline():
            self._go_to_target()
        elif spent and not (state.attempt and state.stage == "instalments"):
            self._give_verdict(_SPENT)
        elif state.stage == "instalments":
            self._next_stage(at_once=force or spent)
        elif cause := (_FORCED if force else self._clock.trigger()):
            if state.stage == "growth":
                self.end_growth(cause)
            elif state.stage == "waiting":
                self._start(cause)
            else:
                self._end_trial(cause)
        if spent and not state.complete:
            self._wrap_up()

    def _level(self) -> Level:
        return self.state.history.level(
            window=self.schedule.window, patience=self._clock.patience()
        )

    def _start(self, cause: str) -> None:
        """Begin the task, or the first after it that has something to do and is due."""
        state, task = self.state, self._task
        binding = task.binding and not self.executor.meets_target()
        state.ready = False
        kind: Kind = "restructure"
        details: dict[str, Any] = {}
        try:
            if task.binding and not binding and not task.step.replaces:
                raise NothingToDoError("the network already meets the target")
            stages, interval = self._clock.stages(binding)
            state.attempt = Attempt(self._level(), state.history, binding, stages, interval)
            self.executor.begin(twin=task.step.has_twin and not binding)
            done, details = self._apply(1)
        except NotYetError as skip_reason:
            kind, done = "skip", _clause(skip_reason)
        except NothingToDoError as skip_reason:
            if state.attempt:
                self.executor.keep()
            state.attempt = None
            self._skip_task(_clause(skip_reason))
            self._carry_on(cause)
            return
        state.first_phase = state.first_phase or state.history.seen
        tries = f" (try {state.failures + 1} of {task.step.tries})" if state.failures else ""
        self._applied(1, f"{cause}; {done}{tries}", details, kind)

    def _apply(self, stage: int) -> tuple[str, dict[str, Any]]:
        state, attempt = self.state, self.state.attempt
        assert attempt
        past_target = self._binding is not None and state.task > self._binding
        at = Position(stage, attempt.stages, state.failures, attempt.binding, past_target)
        return self.executor.apply(self._task.step, at)

    def _next_stage(self, *, at_once: bool) -> None:
        state, attempt = self.state, self.state.attempt
        assert attempt
        if at_once or state.validation - state.since >= attempt.interval:
            stage = attempt.stages if at_once else attempt.stage + 1
            try:
                self._applied(stage, *self._apply(stage))
            except NothingToDoError as skip_reason:
                self._applied(stage, _clause(skip_reason), {}, "skip")

    def _applied(
        self, stage: int, reason: str, details: dict[str, Any], kind: Kind = "restructure"
    ) -> None:
        attempt, task = self.state.attempt, self._task
        assert attempt
        attempt.stage = stage
        if attempt.stages > 1:
            reason += f" (stage {stage} of {attempt.stages})"
        self._enter(
            "instalments" if stage < attempt.stages else "growth" if task.holds else "trial"
        )
        self._record(kind, reason, details=details)
        if task.holds:
            self._record("switch", "only the new parameters train")
        if task.sequel and stage == attempt.stages:
            at = Position(stage + 1, stage + 1, self.state.failures)
            done, details = self.executor.apply(task.sequel, at)
            self._record("restructure", done, label(task.sequel.step), details)

    def _end_trial(self, cause: str) -> None:
        state, task = self.state, self.state.task
        learned_on = self.executor.twin is not None
        if self._give_verdict(cause):
            self._carry_on(cause, again=state.task == task)
        elif self._wait():
            same_timing = state.task == task or self._task.follows
            state.ready = same_timing and self._task.trigger.outlasts_rollback and not learned_on
            self._pace("waiting")
            if state.due == state.validation and self._task.trigger.automatic:
                self._start("the budget leaves no time to wait")

    def _carry_on(self, cause: str, *, again: bool = False) -> None:
        """Start the next task now, unless it has a trigger of its own that has yet to fire."""
        if self._wait():
            at_once = again or self._task.follows or cause in (_FORCED, _DEADLINE)
            if fired := (cause if at_once else self._clock.trigger()):
                self._start(fired)

    def _give_verdict(self, cause: str) -> bool:
        """Judge the open try, if there is one. False if it was rolled back."""
        state, attempt = self.state, self.state.attempt
        if attempt is None:
            return True
        task = self._task
        if task.step.verdict == "always":
            verdict = Verdict(True, 'kept unjudged, as its verdict is "always"')
        elif not state.history.seen:
            verdict = Verdict(attempt.binding, "no validation is left to judge it")
        elif attempt.binding:
            story = change(attempt.before, self._level(), self.schedule)
            verdict = Verdict(True, f"{story}: a cut to the target always stays")
        elif attempt.leads:
            verdict = judge_by_twin(attempt.leads, attempt.history, task.step, self.schedule)
            if verdict.undecided and not self.executor.outgrew_twin():
                verdict = Verdict(False, "nothing was added; the twin takes over")
        elif task.step.growth:
            verdict = judge_growth(attempt.before, self._level(), task.step, self.schedule)
        else:
            uncut = state.uncut or attempt.before
            verdict = judge_cut(attempt.before, self._level(), uncut, task.step, self.schedule)
        if verdict.keep and state.stage == "growth":
            self.executor.release()
            state.stage = "trial"
            self._record("switch", f"{cause}; all parameters train again")
        self._close(verdict._replace(reason=f"{cause}; {verdict.reason}"))
        return verdict.keep

    def _close(self, verdict: Verdict) -> None:
        state, attempt, task = self.state, self.state.attempt, self._task
        assert attempt
        state.attempt, state.stage = None, "waiting"
        details = {"difference": verdict.difference, "margin": verdict.margin}
        if verdict.keep:
            self.executor.keep()
            kind: Kind = "undecided" if verdict.undecided else "keep"
            self._record(kind, verdict.reason, details=details)
            if not task.step.growth:
                # Later cuts are compared with the score after the target, which always stays.
                state.uncut = None if attempt.binding else state.uncut or attempt.before
            state.kept, state.failures = state.kept + 1, 0
            if state.kept >= task.repeats:
                self._next_task()
            return
        self.executor.roll_back()
        self._record("rollback", verdict.reason, details=details)
        state.history, state.since = attempt.history, state.validation
        state.failures += 1
        if state.failures >= task.step.tries:
            self._skip_task(f"out of tries ({task.step.tries})")
        elif not self._clock.can_retry():
            self._skip_task("the budget leaves no time for another try")

    def _go_to_target(self) -> None:
        state = self.state
        assert self._binding is not None
        self._give_verdict(_DEADLINE)
        while state.task < self._binding:
            self._skip_task(_DEADLINE)
        self._start(_DEADLINE)

    def _wrap_up(self) -> None:
        self._give_verdict(_SPENT)
        while self.state.task < len(self.tasks):
            self._skip_task(_SPENT)
        self._wait()

    def _skip_task(self, reason: str) -> None:
        self._record("skip", reason)
        self._next_task()

    def _next_task(self) -> None:
        self.state.task += 1
        self.state.kept = self.state.failures = 0

    def _wait(self) -> bool:
        """Wait for the task's trigger. False if there is no task left."""
        state = self.state
        if state.task < len(self.tasks):
            self._pace("waiting")
        elif not state.complete:
            state.complete = True
            self._record("complete", "the plan has no more steps")
        return not state.complete

    def _enter(self, stage: Stage) -> None:
        self.state.history, self.state.since = History(), self.state.validation
        if self.state.attempt:
            self.state.attempt.leads = ()
        self._pace(stage)

    def _pace(self, stage: Stage) -> None:
        self.state.stage = stage
        allowed = self._clock.allowance(stage)
        self.state.due = None if allowed is None else self.state.validation + allowed

    def _record(
        self, kind: Kind, reason: str, step: str | None = None, details: Any = None
    ) -> None:
        state = self.state
        step = step or (None if kind == "complete" else self._task.name)
        size = self.executor.parameters()
        state.decisions.append(
            Decision(kind, step, reason, state.validation, state.phase, size, details or {})
        )


def _clause(error: NothingToDoError) -> str:
    return str(error).rstrip(".") or "the step has nothing to do"
