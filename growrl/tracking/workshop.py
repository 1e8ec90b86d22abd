"""The phase machine's subject in torch: it carries out orders, and can undo them."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import numpy as np
from torch import nn

from growrl import surgery
from growrl.surgery import Change
from growrl.tracking import operations
from growrl.tracking.plan import CUTTING, GROWING
from growrl.tracking.progress import NothingToDoError, NotYetError, Order
from growrl.tracking.rates import Rates
from growrl.tracking.records import Records
from growrl.tracking.schedule import Schedule, Step


class Workshop:
    """Holds the network, its followers, optimizer and scheduler, and the snapshots of them."""

    def __init__(
        self,
        net: nn.Module,
        schedule: Schedule,
        supplies: operations.Supplies,
        seed: int,
        rates: Rates,
    ) -> None:
        self.net, self.rates = net, rates
        self.records = Records()
        self._schedule, self._supplies, self._seed = schedule, supplies, seed
        self._orders = 0
        self._snapshot: dict[str, Any] | None = None
        self._route: tuple[int, int] | None = None
        self._lr: tuple[float | None, float] = (schedule.lr_restart, 1.0)
        self._own_work = False

    def attach(self, followers: Iterable[nn.Module], by_hand: Callable[[Change], None]) -> None:
        """Take the network over. `by_hand` hears of operations that others apply to it."""
        self._by_hand = by_hand
        self.rig = surgery.TrainState(
            self.net, self.rates.build_optimizer, followers, self._changed
        )
        try:
            self.rates.attach(self.rig.optimizer, self._schedule.mode)
        except BaseException:
            self.rig.detach()
            raise

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """If the block raises, everything here is as it was."""
        attributes = dict(vars(self))
        scheduler, scheduler_state = self.rates.scheduler, self.rates.state_dict()
        try:
            with self.rig.transaction():
                yield
        except BaseException:
            vars(self).update(attributes)
            self.rates.scheduler = scheduler
            self.rates.load_state_dict(scheduler_state)
            raise

    def parameters(self) -> int:
        return surgery.count_parameters(self.net)

    def begin(self) -> None:
        teacher, referee = self.records.teacher, self._supplies.referee
        if (
            teacher
            and referee
            and teacher.parameters == self.parameters()
            and referee(surgery.copy_of(self.net, teacher.network), self.net)
        ):
            # It inherits the merit that a student has to beat.
            winner = teacher._replace(network=surgery.capture(self.net))
            self.records = replace(self.records, teacher=winner)
        self._snapshot = self._present()

    def apply(self, order: Order) -> str:
        step = order.step
        lower = step.retry_lr_factor**order.failures
        # A rate that carries on must be lowered once a try, not once an instalment.
        self._lr = (step.lr_restart, 1.0 if step.lr_restart is None and order.stage > 1 else lower)
        try:
            with self._at_work():
                change = self._operate(order)
        except surgery.NothingToDoError as obstacle:
            reason = str(obstacle).rstrip(".")
            # After its cut, the target is the limit.
            if order.limit != self._schedule.max_parameters:
                reason = reason.replace("max_parameters", "target_parameters")
            raise NothingToDoError(reason) from None
        if not change.layers:
            if step.step == "recycle":
                raise (NotYetError if order.stages > 1 else NothingToDoError)("no unit is dormant")
            if step.step == "rewire":
                raise NothingToDoError("no weight would move at this rewire_ratio and gradient")
            raise NothingToDoError("the network is that sparse already")
        if change.parameters_after != change.parameters_before:
            self.records = replace(self.records, trial=None)
        if step.step in GROWING and step.growth_patience != 0:
            self.rig.hold(change)
        return change.summary.rstrip(".")

    def recycle(self) -> None:
        """Restart dormant units, outside the plan. The learning rate carries on."""
        order = Order(self._schedule.settings(Step(step="recycle", layers=None)))
        lr, self._lr = self._lr, (None, 1.0)
        try:
            with self._at_work(), suppress(surgery.NothingToDoError):
                self._operate(order)
        finally:
            self._lr = lr

    @contextmanager
    def _at_work(self) -> Iterator[None]:
        """Changes within the block are not taken for the user's own."""
        self._own_work = True
        try:
            yield
        finally:
            self._own_work = False

    def _operate(self, order: Order) -> Change:
        net, name, supplies = self.net, order.step.step, self._supplies
        self._orders += 1
        seed = int(np.random.SeedSequence([self._seed, self._orders]).generate_state(1)[0])
        if name in GROWING:
            return operations.grow(net, order, supplies, seed, self._schedule.max_dendrites)
        if name in CUTTING:
            return operations.cut(net, order, supplies, seed, self._next_size(order, seed))
        if name == "distill":
            best = self.records.teacher
            teacher = surgery.copy_of(net, best.network if best else None)
            return operations.teach(net, teacher, order, supplies, seed)
        return operations.renew(net, order, supplies, seed)

    def _next_size(self, order: Order, seed: int) -> int | None:
        """The size after this instalment, on a cubic curve: fast at first, gently at the end."""
        if order.stages == 1:
            return order.target
        if self._route is None:
            end = operations.size_after_cut(self.net, order, self._supplies, seed)
            self._route = (self.parameters(), end)
        start, end = self._route
        return math.floor(end + (start - end) * (1 - order.stage / order.stages) ** 3)

    def release(self) -> None:
        self.rig.release()
        self.rig.rebuild_optimizer()
        share, factor = self._lr
        self._set_rate(share, 1.0 if share is None else factor)

    def keep(self) -> None:
        target = self._schedule.target_parameters
        self.records = self.records.after_keeping(self.parameters(), target)
        self._snapshot = self._route = None

    def roll_back(self) -> None:
        assert self._snapshot
        self._restore(self._snapshot)
        self.records = replace(self.records, trial=None)
        self._snapshot = self._route = None

    def _changed(self, change: Change) -> None:
        if self._own_work:
            self._set_rate(*self._lr)
            return
        with self.transaction():
            self._set_rate(self._schedule.lr_restart, 1.0)
            self._by_hand(change)
            if change.parameters_after != change.parameters_before:
                self.records = Records(teacher=self.records.teacher)

    def _set_rate(self, share: float | None, factor: float) -> None:
        if share is None:
            self.rates.carry_on(factor)
        else:
            self.rates.restart(share * factor)

    def _present(self) -> dict[str, Any]:
        return {"rig": self.rig.snapshot(), "scheduler": self.rates.state_dict()}

    def _restore(self, snapshot: Mapping[str, Any]) -> None:
        self.rig.restore(snapshot["rig"])
        self.rates.load_state_dict(snapshot["scheduler"])

    def state_dict(self) -> dict[str, Any]:
        return {
            "present": self._present(),
            "snapshot": self._snapshot,
            "records": self.records.to_tree(),
            "seed": self._seed,
            "orders": self._orders,
            "route": self._route,
            "lr": self._lr,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._restore(state["present"])
        self._snapshot, self.records = state["snapshot"], Records.from_tree(state["records"])
        self._seed, self._orders = state["seed"], state["orders"]
        self._route, self._lr = state["route"], state["lr"]

    def branch_from(self, state: Mapping[str, Any]) -> None:
        """Take another run's weights and moments, with no try open and nothing held."""
        self.rig.restore(state["present"]["rig"])
        self.rig.release()
        self.rig.rebuild_optimizer()
        self.rates.restart(1.0)
        self.records = Records.from_tree(state["records"]).inherited()
        self.keep()
