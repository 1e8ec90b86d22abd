"""What the phase machine acts through: it applies steps to the network, and can undo them."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import nn

from growrl import surgery
from growrl.errors import GrowrlError, NothingToDoError
from growrl.plugins import running
from growrl.policies.budgets import Budget
from growrl.surgery.analysis.calling import draw, placement
from growrl.surgery.analysis.state import Undo, remember_tables, seeded, uncompiled, undone_on_error
from growrl.surgery.operations.placement import NoRoomError
from growrl.tracking.applying import apply_step
from growrl.tracking.best_networks import BestNetworks, ScoredNetwork
from growrl.tracking.callbacks import Callbacks
from growrl.tracking.plan import Position, Task, make_tasks
from growrl.tracking.rates import LearningRates
from growrl.tracking.schedule import Schedule
from growrl.tracking.steps.base import Context, Step
from growrl.tracking.twin import Twin


class PlanExecutor:
    """Holds the network, its followers, optimizer and scheduler, and the snapshots of them."""

    def __init__(self, net: nn.Module, schedule: Schedule, callbacks: Callbacks, seed: int) -> None:
        self.net, self._schedule, self._callbacks = uncompiled(net), schedule, callbacks
        self.rates = LearningRates(callbacks.optimizer, callbacks.scheduler)
        self.best, self.budget = BestNetworks(), Budget(schedule.targets)
        self.twin: Twin | None = None
        self._seed, self._applied = seed, 0
        self._snapshot: dict[str, Any] | None = None
        # The sizes at which the gradual cut that is under way began and will end.
        self._cut_range: tuple[int, int] | None = None
        self._lr: tuple[float | None, float] = (schedule.lr_restart, 1.0)

    def checked_tasks(self) -> Sequence[Task]:
        """The plan's tasks. Raises now what would otherwise stop the run hours later."""

        def check(step: Step, net: nn.Module, at: Position) -> nn.Module:
            self._callbacks.require(step)
            target = self._schedule.target_parameters
            above = at.binding and surgery.count_parameters(net) > (target or 0)
            context = self._context(net, at, target if above else None, 0)
            with running("step", type(step)):
                replacement = step.check(net, context)
            return net if replacement is None else replacement

        budget, net = self.budget, self.net
        tasks = make_tasks(
            self._schedule, lambda step: budget.fits(check(step, self.net, Position()))
        )
        for task in tasks:
            binding = task.binding and not budget.fits(net)
            for step in task.steps:
                net = check(step, net, Position(binding=binding))
            if binding and not budget.counts_parameters_only:
                budget.enforce(surgery.copy_of(net))
        for step in map(self._schedule.settings, self._schedule.periodic):
            check(step, self.net, self._outside(step, 1.0))
        return tasks

    def attach(self, followers: Iterable[nn.Module], *hooks: Any) -> None:
        """Build the optimizer and take the network over. `hooks` are those of `TrainState`."""
        self.state = surgery.TrainState(self.net, self.rates.build_optimizer, followers, *hooks)
        with undone_on_error(self.state.detach):
            if self._schedule.sparse_start and not self.meets_target():
                size = self.budget.limits["parameters"]
                self.state.restructure("start", lambda _: surgery.start_sparse(self.net, size))
            self.rates.attach(self.state.optimizer, self._schedule.mode)

    def remember(self) -> list[Undo]:
        """Functions that put back all that the train state's transaction does not."""
        undo = [remember_tables([vars(self)]), *self.rates.remember()]
        if twin := self.twin:
            undo += [*twin.rates.remember(), remember_tables(twin.state.optimizer.param_groups)]
        return undo

    def outgrew_twin(self) -> bool:
        return bool(self.twin and self.parameters() > surgery.count_parameters(self.twin.state.net))

    def parameters(self) -> int:
        return surgery.count_parameters(self.net)

    def meets_target(self, record: ScoredNetwork | None = None) -> bool:
        """Whether the network does, as it is or as it was at `record`."""
        if record and self.budget.counts_parameters_only:
            return record.parameters <= self.budget.limits.get("parameters", record.parameters)
        return self.budget.fits(surgery.copy_of(self.net, record.network) if record else self.net)

    def best_record(self) -> ScoredNetwork | None:
        """A network on trial counts only if it meets a target that the kept one misses."""
        rivals = self.best.kept, self.best.trial if self.budget else None
        return next((record for record in rivals if record and self.meets_target(record)), None)

    def begin(self, *, twin: bool) -> None:
        """Make what `roll_back` returns to: a snapshot, or a twin that learns on."""
        teacher, referee = self.best.teacher, self._callbacks.referee
        if (
            teacher
            and referee
            and teacher.parameters == self.parameters()
            and referee(self.teacher(), self.net)
        ):
            # The latest network has won, and inherits the score that a student has to beat.
            winner = teacher._replace(network=surgery.capture(self.net))
            self.best = replace(self.best, teacher=winner)
        self.twin = Twin(self.state, self.rates) if twin else None
        self._snapshot = None if twin else _snapshot_of(self)

    def apply(self, step: Step, at: Position) -> tuple[str, dict[str, Any]]:
        """Say what changed, and give the details; or raise `NothingToDoError`."""
        # A rate that carries on is lowered once for each try, and not again at its later stages.
        later = step.lr_restart is None and at.stage > 1
        self._lr = (step.lr_restart, 1.0 if later else step.retry_lr_factor**at.failures)
        change = self._restructure(step, at)
        self.rates.restart(*self._lr)
        if change.parameters_after != change.parameters_before:
            self.best = replace(self.best, trial=None)
        if step.growth and step.growth_patience != 0:
            self.state.hold(change)
        details = dict(change.details)
        return change.summary + (f" ({details.pop('why')})" if "why" in details else ""), details

    def apply_unjudged(self, step: Step, progress: float | None) -> surgery.Change | None:
        """Apply `step` outside the plan, if it has anything to do. The learning rate carries on."""
        try:
            change = self._restructure(self._schedule.settings(step), self._outside(step, progress))
        except NothingToDoError:
            return None
        self.rates.restart(None)
        return change

    def _outside(self, step: Step, progress: float | None) -> Position:
        binding = progress is not None and step.cuts and self._schedule.periodic_cut
        past_target = bool(self.budget) and step.growth
        return Position(binding=binding, past_target=past_target, progress=progress)

    def _restructure(self, step: Step, at: Position) -> surgery.Change:
        self._applied += 1
        seed = int(np.random.SeedSequence([self._seed, self._applied]).generate_state(1)[0])
        target = (self._schedule.target_parameters or self.parameters()) if at.binding else None
        context = self._context(self.net, at, target, seed)
        # A step can meet a number of parameters by itself. Other targets are checked after it.
        due = at.stage == at.stages if at.binding else at.past_target
        budget = self.budget if due and not self.budget.counts_parameters_only else None
        try:
            return apply_step(self.state, step, context, budget)
        except NoRoomError as error:
            if error.limit == context.max_parameters != self._schedule.max_parameters:
                raise NoRoomError(error.needed, error.limit, "target_parameters") from None
            raise

    def _context(self, net: nn.Module, at: Position, target: int | None, seed: int) -> Context:
        given, schedule = self._callbacks, self._schedule

        def stage_size(final: Callable[[], int]) -> int:
            """Gradual pruning's cubic curve (Zhu and Gupta 2017), which cuts most at the start."""
            start, end = self._cut_range = self._cut_range or (self.parameters(), final())
            return math.floor(end + (start - end) * (1 - at.stage / at.stages) ** 3)

        def student(name: str) -> nn.Module:
            assert given.student
            with seeded(net, seed), torch.inference_mode(False):
                built = given.student(name)
                if not isinstance(built, nn.Module):
                    raise GrowrlError(f"student({name!r}) must return a network, not {built!r}.")
                return built.to(*placement(net))

        limits = [schedule.max_parameters, schedule.target_parameters if at.past_target else None]
        return Context(
            stage=at.stage,
            stages=at.stages,
            failures=at.failures,
            progress=at.progress,
            target_parameters=target,
            budget=self.budget if at.binding and not self.budget.counts_parameters_only else None,
            max_parameters=min(filter(None, limits), default=None),
            batches=given.batches,
            batch=lambda: draw(net, given.batches, 1)[0],
            loss=given.loss,
            seed=seed,
            generator=torch.Generator().manual_seed(seed),
            student=student,
            teacher=self.teacher,
            descent=given.descent,
            stage_size=stage_size,
        )

    def teacher(self) -> nn.Module:
        return surgery.copy_of(self.net, self.best.teacher.network if self.best.teacher else None)

    def release(self) -> None:
        """End a growth phase."""
        self.state.rebuild_optimizer()
        share, factor = self._lr
        self.rates.restart(share, 1.0 if share is None else factor)

    def keep(self) -> None:
        self.best = self.best.after_keeping(self.parameters(), bool(self.budget))
        self._snapshot = self._cut_range = self.twin = None

    def roll_back(self) -> None:
        snapshot = _snapshot_of(self.twin) if self.twin else self._snapshot
        assert snapshot
        self._restore(snapshot)
        self.best = replace(self.best, trial=None)
        self._snapshot = self._cut_range = self.twin = None

    def _restore(self, snapshot: Mapping[str, Any]) -> None:
        self.state.restore(snapshot["rig"])
        self.rates.load_state_dict(snapshot["scheduler"])

    def state_dict(self) -> dict[str, Any]:
        return {
            "present": _snapshot_of(self),
            "twin": self.twin and _snapshot_of(self.twin),
            "snapshot": self._snapshot,
            "records": self.best.to_tree(),
            "seed": self._seed,
            "orders": self._applied,
            "route": self._cut_range,
            "lr": self._lr,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.twin = None
        if state["twin"]:
            self._restore(state["twin"])
            self.twin = Twin(self.state, self.rates)
        self._restore(state["present"])
        self._snapshot, self.best = state["snapshot"], BestNetworks.from_tree(state["records"])
        self._seed, self._applied = state["seed"], state["orders"]
        self._cut_range, self._lr = state["route"], state["lr"]

    def branch_from(self, state: Mapping[str, Any]) -> None:
        """Take another run's weights and moments, with no try open and nothing held."""
        self.state.restore(state["present"]["rig"])
        self.state.rebuild_optimizer()
        self.rates.restart(1.0)
        self.best = BestNetworks.from_tree(state["records"]).inherited()
        self.keep()


def _snapshot_of(owner: PlanExecutor | Twin) -> dict[str, Any]:
    return {"rig": owner.state.snapshot(), "scheduler": owner.rates.state_dict()}
