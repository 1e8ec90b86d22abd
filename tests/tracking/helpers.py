"""A network reduced to its size, for tests of the phase machine."""

from growrl.tracking.machine import PhaseMachine
from growrl.tracking.progress import NothingToDoError
from growrl.tracking.schedule import Schedule
from growrl.tracking.scores import read_score


class Sized:
    """Growth adds 100 parameters; a cut halves them, or goes to the target in the end."""

    def __init__(self):
        self.size, self.saved, self.held, self.orders = 1000, None, False, []

    def parameters(self):
        return self.size

    def begin(self):
        assert self.saved is None
        self.saved = self.size

    def apply(self, order):
        if order.step.step in ("dendrites", "widen"):
            if order.limit is not None and self.size + 100 > order.limit:
                raise NothingToDoError("no room")
            self.size, self.held = self.size + 100, order.step.growth_patience != 0
        elif order.step.network:
            self.size = int(order.step.network)
        elif order.step.step in ("prune", "sparsify"):
            goal = order.target or self.saved // 2
            self.size = self.saved - (self.saved - goal) * order.stage // order.stages
        self.orders.append(order)
        return order.step.step

    def release(self):
        self.held = False

    def keep(self):
        self.saved = None

    def roll_back(self):
        self.size, self.saved, self.held = self.saved, None, False


def machine_for(**settings):
    schedule = Schedule(**settings)
    students = {step.network: int(step.network) for step in schedule.plan if step.network}
    return PhaseMachine(schedule, Sized(), students)


def play(machine, scores, force=()):
    """All decisions on `scores`, forcing at the validations in `force`."""
    return [
        decision
        for score in scores
        for decision in machine.advance(
            read_score(score), force=machine.state.validation + 1 in force
        ).decisions
    ]


def story(decisions):
    """As in "3 restructure, 3 switch"."""
    return ", ".join(f"{d.validation} {d.kind}" for d in decisions)
