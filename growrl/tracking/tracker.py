"""The tracker: give it validation scores, and it restructures the network as the schedule says."""

import os
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn

from growrl import storage, surgery
from growrl.errors import GrowrlError
from growrl.policies.budgets import Budget
from growrl.surgery.analysis.state import Undo, generator_from, wrapping_of
from growrl.surgery.transaction.freezer import holds_of
from growrl.surgery.transaction.moments import OptimizerFactory
from growrl.tracking import checks
from growrl.tracking.best_networks import BestNetworks
from growrl.tracking.callbacks import Callbacks
from growrl.tracking.decisions import Decision, Event, PhaseName
from growrl.tracking.executor import PlanExecutor
from growrl.tracking.machine import PhaseMachine
from growrl.tracking.progress import Progress
from growrl.tracking.rates import SchedulerFactory
from growrl.tracking.schedule import Schedule, describe_targets
from growrl.tracking.scores import Score, read_lead, read_score
from growrl.tracking.steps.base import Step
from growrl.tracking.twin import TrainedNetwork
from growrl.tracking.verdicts import oriented
from growrl.upgrades.trackers import upgraded_tracker

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_VERSION = 1


class Best(NamedTuple):
    """Where `best_network` comes from. Validations count from 1; 0 is before a branch."""

    validation: int
    score: float
    """That validation's score, less the part that was probably luck."""
    parameters: int


class Tracker:
    """Grows and cuts a wrapped network in place, and keeps everything around it in step.

    Args:
        net: A network that went through `growrl.wrap`.
        schedule: The plan, its triggers and its limits.
        optimizer: Builds an optimizer from a list of parameters. Called at each restructuring.
        scheduler: Builds a scheduler from the optimizer. The tracker steps it once a validation.
        followers: Copies that must keep the network's structure, such as a target network.
        batches: Gives a batch: the network's input, or something that has it as `.inputs`.
        loss: `loss(net, batch)`, the training loss.
        student: Builds a fresh instance of the network's class from a distill step's `network`.
        seed: For all of the tracker's randomness. By default, what `torch.manual_seed` was given.
        on_decision: Called with each `Decision`, once its validation has been recorded.
        referee: `referee(best, latest)` says whether the latest network is to replace the
            best-validated one as the teacher. It is asked just before a step.
        descent: A faster way to take the gradient steps of distillation, as for `growrl.distill`.
        progress: Gives the share of the training that is done, from 0 to 1, for periodic steps.
        check: Refuse settings that the plan's steps ignore, and try `batches` and `loss` once.
    """

    def __init__(
        self,
        net: nn.Module,
        schedule: Schedule,
        *,
        optimizer: OptimizerFactory,
        scheduler: SchedulerFactory | None = None,
        followers: Iterable[nn.Module] = (),
        batches: Callable[[], Any] | None = None,
        loss: Callable[[Any, Any], Tensor] | None = None,
        student: Callable[[str], nn.Module] | None = None,
        seed: int | None = None,
        on_decision: Callable[[Decision], object] | None = None,
        referee: Callable[[nn.Module, nn.Module], bool] | None = None,
        descent: Any = None,
        progress: Callable[[], float] | None = None,
        check: bool = True,
    ) -> None:
        wrapping_of(net)
        if not isinstance(schedule, Schedule):
            raise GrowrlError(f"schedule must be a growrl.Schedule(...), not {schedule!r:.60}.")
        if schedule.periodic and progress is None:
            raise GrowrlError(
                "Periodic steps need a training loop that applies them. Give the tracker "
                "progress=lambda: step / total_steps, and call tracker.apply_periodic() there."
            )
        seed = torch.initial_seed() if seed is None else generator_from(seed).initial_seed()
        counts = Budget({}).of(schedule.targets, net).limits
        schedule = schedule.model_copy(update={f"target_{key}": counts[key] for key in counts})
        self._callbacks = Callbacks(
            optimizer, scheduler, batches, loss, student, on_decision, referee, descent, progress
        )
        self._check, self._executor = check, PlanExecutor(net, schedule, self._callbacks, seed)
        tasks = self._executor.checked_tasks()
        checks.require_fit(schedule, tasks)
        if check:
            checks.require_read(schedule, tasks)
        self._machine = PhaseMachine(schedule, tasks, self._executor)
        self._executor.attach(followers, self._changed_by_hand, self._remember)

    @property
    def schedule(self) -> Schedule:
        return self._machine.schedule

    @property
    def optimizer(self) -> torch.optim.Optimizer:
        """Always the same object, and always over the live parameters."""
        return self._executor.state.optimizer

    @property
    def twin(self) -> TrainedNetwork | None:
        """The unchanged copy that a step is on trial against, if its verdict needs one."""
        return self._executor.twin.learner if self._executor.twin else None

    @property
    def learners(self) -> tuple[TrainedNetwork, ...]:
        """The network and then the twin, if any: each with `net`, `followers` and `optimizer`."""
        own = TrainedNetwork(self._executor.net, self._executor.state.followers, self.optimizer)
        return (own, self.twin) if self.twin else (own,)

    @property
    def scheduler(self) -> Any:
        """The present scheduler, or None. A restart of the learning rate replaces it."""
        return self._executor.rates.scheduler

    @property
    def phase(self) -> PhaseName:
        """Either "growth", in which only new parameters train, or "normal"."""
        return self._machine.state.phase

    @property
    def complete(self) -> bool:
        """Whether the plan has no more steps."""
        return self._machine.state.complete

    @property
    def decisions(self) -> tuple[Decision, ...]:
        """Every decision so far, with its reason."""
        return tuple(self._machine.state.decisions)

    @property
    def history(self) -> list[dict[str, Any]]:
        """A row for each validation: its score and standard error, the phase and the size."""
        return [asdict(row) for row in self._machine.state.rows]

    def plot(self) -> "Figure":
        """Score and size over the validations, with growth phases shaded. Has `savefig(path)`."""
        from growrl.tracking.plot import plot_history

        return plot_history(self._machine.state)

    @property
    def best(self) -> Best | None:
        """What `best_network` would return; None if that network has not been validated."""
        record = self._executor.best_record()
        if record is None:
            return None
        return Best(record.validation, oriented(record.merit, self.schedule), record.parameters)

    def add_validation_score(self, returns: Any, force: bool = False, *, twin: Any = None) -> Event:
        """Record a validation of the network as it is now, and act on it.

        `returns` is the list of episode returns, or one number. `force` ends the phase now.
        `twin` is the twin's returns on the same episodes, for as long as there is one.
        If anything but `on_decision` raises, the call has changed nothing.
        """
        score, executor = read_score(returns), self._executor
        if (twin is None) != (executor.twin is None):
            raise GrowrlError(
                "A twin runs from a step with verdict='twin' or 'lenient' to its end, and just now "
                f"{'one does' if executor.twin else 'none does'}. Train each of tracker.learners, "
                "and pass twin=tracker.twin and play(tracker.twin.net)."
            )
        twins = None if twin is None else (read_score(twin), read_lead(returns, twin))
        with self._state().transaction():
            self._offer(executor.net, score, of_twin=False)
            executor.rates.step(score.mean)
            if executor.twin and twins:
                self._offer(executor.twin.learner.net, twins[0], of_twin=True)
                executor.twin.rates.step(twins[0].mean)
            event = self._machine.advance(score, force=force, twin=twins)
        given = self._callbacks
        if self._check and self._machine.state.validation == 1 and given.batches is not None:
            given.try_out(executor.net)
        if given.on_decision:
            for decision in event.decisions:
                given.on_decision(decision)
        return event

    def _offer(self, net: nn.Module, score: Score, *, of_twin: bool) -> None:
        """Enter `net` among the best networks. A twin has the structure that was last kept."""
        machine, state = self._machine, self._machine.state
        self._executor.best = self._executor.best.offer(
            net,
            machine.smoothed_score(score, of_twin=of_twin),
            state.validation + 1,
            on_trial=state.attempt is not None and not of_twin,
            teaching=any("teacher" in step.needs for step in self.schedule.plan),
        )

    def apply(self, step: Step) -> surgery.Change | None:
        """Apply `step` now, outside the plan: with no verdict, and at the present learning rate.

        It is for upkeep between validations, such as recycling dormant units. It does nothing in a
        growth phase or during a twin's trial, which it would disturb, and then returns None.
        """
        return self._apply_unjudged(step, None)

    def apply_periodic(self) -> list[surgery.Change]:
        """Apply the schedule's `periodic` steps as `apply` would, if `progress()` is in their span.

        Call it at a fixed interval, such as every 1,000 updates. After the span it only finishes a
        cut that has not yet met the target.
        """
        schedule, progress = self.schedule, self._callbacks.progress
        start, end = schedule.periodic_from, schedule.periodic_until
        share = (progress() - start) / (end - start) if progress else 0.0
        unfinished = schedule.periodic_cut and not self._executor.meets_target()
        if share < 0 or (share > 1 and not unfinished):
            return []
        changes = [self._apply_unjudged(step, min(share, 1.0)) for step in schedule.periodic]
        return [change for change in changes if change]

    def _apply_unjudged(self, step: Step, progress: float | None) -> surgery.Change | None:
        if self.phase == "growth" or self.twin:
            return None
        with self._state().transaction():
            change = self._executor.apply_unjudged(step, progress)
            if change and change.parameters_after != change.parameters_before:
                self._executor.best = BestNetworks(teacher=self._executor.best.teacher)
                if not self.complete:
                    self._machine.changed_by_hand(change.summary, {}, resized=True)
        return change

    def best_network(self) -> nn.Module:
        """An untracked copy of the best-validated network of the structure that was last kept.

        It meets the schedule's targets; if no network has yet, this is an error.
        """
        record, size = self._executor.best_record(), self._executor.parameters()
        if record is None and not self._executor.meets_target():
            raise GrowrlError(
                f"No network has met {describe_targets(self.schedule)} yet; this one has {size:,} "
                "parameters. "
                "Train on, or give the schedule a `budget` so that the cut is made in time."
            )
        if record and record.parameters > size:
            warnings.warn(
                f"The last cut still awaits its verdict, so this is the network from before it, "
                f"with {record.parameters:,} parameters. Give the schedule a `budget`, or pass "
                "force=True with the last score.",
                stacklevel=2,
            )
        with torch.inference_mode(False):
            return surgery.copy_of(self._executor.net, record.network if record else None)

    def teacher(self) -> nn.Module:
        """An untracked copy of the best network of any structure, if the plan distils one."""
        with torch.inference_mode(False):
            return self._executor.teacher()

    def state_dict(self) -> dict[str, Any]:
        """Everything needed to go on bit for bit: structure, weights, followers and snapshots."""
        return {
            "version": _VERSION,
            "plan": self._outline(),
            "progress": self._machine.state.to_json(),
            "workshop": self._executor.state_dict(),
        }

    def load_state_dict(self, state: Mapping[str, Any], *, new_plan: bool = False) -> None:
        """Take on a saved state, or fail and change nothing.

        With `new_plan`, only weights, moments, best networks and the latest scores are taken.
        This tracker's own plan, learning rate and count of validations start from the beginning.
        """
        with self._state().transaction():
            try:
                self._load(state, new_plan)
            except GrowrlError:
                raise
            except (KeyError, TypeError, ValueError, AttributeError) as error:
                raise GrowrlError(
                    "This is not a whole tracker state. Pass what `state_dict` returned."
                ) from error

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write `state_dict()` to one safetensors file, atomically."""
        storage.save_tree(path, self.state_dict(), kind="tracker", version=_VERSION)

    def load(self, path: str | os.PathLike[str], *, new_plan: bool = False) -> None:
        """Go on from a file that `save` wrote. The network may be freshly wrapped."""
        self.load_state_dict(read_state(path), new_plan=new_plan)

    def _load(self, state: Mapping[str, Any], new_plan: bool) -> None:
        if state["version"] > _VERSION:
            raise GrowrlError("This tracker state is from a newer growrl. Upgrade growrl.")
        state = upgraded_tracker(state)
        progress = Progress.from_json(state["progress"])
        saved, own = state["plan"], self._outline()
        if saved["mode"] != own["mode"]:
            raise GrowrlError(f"The saved tracker had mode={saved['mode']!r}. Use the same mode.")
        if new_plan:
            self._executor.branch_from(state["workshop"])
            self._machine.branch_from(progress)
            if self.schedule.sparse_start and not self._executor.meets_target():
                raise GrowrlError("A sparse start cannot take over a larger network. Start anew.")
        elif saved == own:
            self._executor.load_state_dict(state["workshop"])
            self._machine.state = progress
        else:
            raise GrowrlError(
                f"The saved tracker's plan is {saved['steps']}, and this one's is {own['steps']}. "
                "Use the same plan, or pass new_plan=True to start this one from there."
            )

    def _outline(self) -> dict[str, Any]:
        """What a saved position in the plan depends on. Other settings may change on resuming."""
        steps = [task.name + " to the target" * task.binding for task in self._machine.tasks]
        return {"steps": steps, "mode": self.schedule.mode}

    def _state(self) -> surgery.TrainState:
        if wrapping_of(self._executor.net).train_state != self._executor.state:
            raise GrowrlError("A newer tracker has taken this network over. Use that one.")
        return self._executor.state

    def _remember(self) -> list[Undo]:
        """Functions that put the tracker back as it is now, for a transaction that fails."""
        progress = self._machine.state.copy()
        return [partial(setattr, self._machine, "state", progress), *self._executor.remember()]

    def _changed_by_hand(self, change: surgery.Change) -> None:
        executor, resized = self._executor, change.parameters_after != change.parameters_before
        executor.rates.restart(self.schedule.lr_restart)
        self._machine.changed_by_hand(change.summary, dict(change.details), resized=resized)
        if self.phase == "growth" and not holds_of(executor.net):
            self._machine.end_growth(f"{change.operation} by hand has left nothing to hold")
        if resized:
            executor.best = BestNetworks(teacher=executor.best.teacher)


def read_state(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The `state_dict` in a file that `Tracker.save` wrote."""
    state: dict[str, Any] = storage.load_tree(path, kind="tracker", version=_VERSION)
    return state
