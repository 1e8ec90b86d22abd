"""The tracker: give it validation scores, and it restructures the network as the schedule says."""

import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from growrl import storage, surgery
from growrl.errors import GrowrlError
from growrl.surgery.analysis.state import wrapping_of
from growrl.surgery.distillation.config import Tutor
from growrl.surgery.transaction.freezer import holds_of
from growrl.tracking import operations
from growrl.tracking.decisions import Decision, Event, Phase
from growrl.tracking.machine import PhaseMachine
from growrl.tracking.progress import Progress
from growrl.tracking.rates import OptimizerFactory, Rates, SchedulerFactory
from growrl.tracking.schedule import Schedule
from growrl.tracking.scores import read_score
from growrl.tracking.verdicts import oriented
from growrl.tracking.workshop import Workshop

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
        _tutor: Tutor | None = None,  # not public: how growrl's own loop compiles distillation
        _referee: operations.Referee | None = None,  # not public: how it checks a teacher
    ) -> None:
        wrapping_of(net)
        _check_arguments(schedule, seed)
        supplies = operations.Supplies(batches, loss, student, _tutor, _referee)
        sizes = operations.student_sizes(net, schedule, supplies)
        seed = torch.initial_seed() if seed is None else int(seed)
        self._shop = Workshop(net, schedule, supplies, seed, Rates(optimizer, scheduler))
        self._machine = PhaseMachine(schedule, self._shop, sizes)
        operations.check_tasks(net, self._machine.tasks, schedule.target_parameters, supplies)
        self._shop.attach(followers, self._changed_by_hand)

    @property
    def schedule(self) -> Schedule:
        return self._machine.schedule

    @property
    def optimizer(self) -> torch.optim.Optimizer:
        """Always the same object, and always over the live parameters."""
        return self._shop.rig.optimizer

    @property
    def scheduler(self) -> Any:
        """The present scheduler, or None. A restart of the learning rate replaces it."""
        return self._shop.rates.scheduler

    @property
    def phase(self) -> Phase:
        """Either "growth", in which only new parameters train, or "normal"."""
        return self._machine.phase

    @property
    def complete(self) -> bool:
        """Whether the plan has no more steps."""
        return self._machine.state.complete

    @property
    def decisions(self) -> tuple[Decision, ...]:
        """Every decision so far, with its reason."""
        return tuple(self._machine.state.decisions)

    @property
    def best(self) -> Best | None:
        """What `best_network` would return; None if that network has not been validated."""
        record = self._shop.records.best(self.schedule.target_parameters)
        if record is None:
            return None
        return Best(record.validation, oriented(record.merit, self.schedule), record.parameters)

    def add_validation_score(self, returns: Any, force: bool = False) -> Event:
        """Record a validation of the network as it is now, and act on it.

        `returns` is the list of episode returns, or one number. `force` ends the phase now.
        If anything raises, the call has changed nothing.
        """
        score, shop, state = read_score(returns), self._shop, self._machine.state
        with self._transaction():
            remaining = self._machine.tasks[state.task :]
            shop.records = shop.records.offer(
                shop.net,
                self._machine.merit(score),
                state.validation + 1,
                on_trial=state.attempt is not None,
                teaching=any(task.lesson or task.name == "distill" for task in remaining),
            )
            shop.rates.step(score.mean)
            return self._machine.advance(score, force=force)

    def _recycle(self) -> None:
        """Not public: the upkeep behind a run's `recycle_every`. A growth phase skips it."""
        if self.phase == "normal":
            with self._transaction():
                self._shop.recycle()

    def best_network(self) -> nn.Module:
        """An untracked copy of the best-validated network of the structure that was last kept.

        With `target_parameters` it meets the target; if no network has yet, this is an error.
        """
        target, size = self.schedule.target_parameters, self._shop.parameters()
        record = self._shop.records.best(target)
        if record is None and target is not None and size > target:
            raise GrowrlError(
                f"No network has met target_parameters ({target:,}) yet; this one has {size:,}. "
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
            return surgery.copy_of(self._shop.net, record.network if record else None)

    def state_dict(self) -> dict[str, Any]:
        """Everything needed to go on bit for bit: structure, weights, followers and snapshots."""
        return {
            "version": _VERSION,
            "plan": self._outline(),
            "progress": self._machine.state.to_json(),
            "workshop": self._shop.state_dict(),
        }

    def load_state_dict(self, state: Mapping[str, Any], *, new_plan: bool = False) -> None:
        """Take on a saved state, or fail and change nothing.

        With `new_plan`, only weights, moments, best networks and the latest scores are taken.
        This tracker's own plan, learning rate and count of validations start from the beginning.
        """
        with self._transaction():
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
        progress = Progress.from_json(state["progress"])
        saved, own = state["plan"], self._outline()
        if saved["mode"] != own["mode"]:
            raise GrowrlError(f"The saved tracker had mode={saved['mode']!r}. Use the same mode.")
        if new_plan:
            self._shop.branch_from(state["workshop"])
            self._machine.branch_from(progress)
        elif saved == own:
            self._shop.load_state_dict(state["workshop"])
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

    @contextmanager
    def _transaction(self) -> Iterator[None]:
        if wrapping_of(self._shop.net).rig is not self._shop.rig:
            raise GrowrlError("A newer tracker has taken this network over. Use that one.")
        progress = self._machine.state.to_json()
        try:
            # Validation loops tend to call this under `inference_mode`, whose tensors cannot train.
            with torch.inference_mode(False), self._shop.transaction():
                yield
        except BaseException:
            self._machine.state = Progress.from_json(progress)
            raise

    def _changed_by_hand(self, change: surgery.Change) -> None:
        with self._transaction():
            resized = change.parameters_after != change.parameters_before
            self._machine.changed_by_hand(change.summary, resized=resized)
            if self.phase == "growth" and not holds_of(self._shop.net):
                self._machine.end_growth(f"{change.operation} by hand has left nothing to hold")


def read_state(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The `state_dict` in a file that `Tracker.save` wrote."""
    state: dict[str, Any] = storage.load_tree(path, kind="tracker", version=_VERSION)
    return state


def _check_arguments(schedule: Schedule, seed: int | None) -> None:
    if not isinstance(schedule, Schedule):
        raise GrowrlError(f"schedule must be a growrl.Schedule(plan=[...]), not {schedule!r:.60}.")
    if seed is not None and (not hasattr(seed, "__index__") or seed < 0):
        raise GrowrlError(f"seed must be a whole number from 0 up, not {seed!r}.")
    waits_for_deadline = "deadline" in schedule.model_fields_set and schedule.target_parameters
    if waits_for_deadline and schedule.budget is None:
        warnings.warn(
            "deadline is a share of `budget`, which is not set, so it has no effect. "
            "Set budget to the number of validations in the run.",
            stacklevel=3,
        )
