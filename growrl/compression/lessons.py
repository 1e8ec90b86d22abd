"""What a teacher does in some states, and teaching that to a student for each kind of action.

A teacher's values are divided by a temperature before the softmax. Unless the user gives it, it is
0.6 of the median gap between a state's best value and the mean of its others. A continuous student
ends in a tanh if the teacher's actions fill their bounds and seldom touch them, and is otherwise
clipped.
"""

import statistics
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from growrl import surgery
from growrl.compression.scaling import ActionScale, Standardiser
from growrl.format.actions import Actions, Box
from growrl.surgery.analysis.state import wrapping_of
from growrl.surgery.distillation.objective import is_masked

REGRET_WEIGHT = 3.0  # for one of two students, since it helps in some games and harms in others
VALUE_WEIGHT = 0.01  # This keeps the values' scale, and takes little of the student's capacity.
# As a share of the usual gap between the best value and the mean of the others. On MinAtar that gap
# is 0.1 to 0.2, and a temperature of about 0.1 taught best.
_TEMPERATURE = 0.6
_ERROR_STATES = 2000

Examples = tuple[Tensor, Tensor]
"""States, and for each the teacher's action values, logits or continuous action."""


def temperature_for(values: Tensor) -> float:
    """It scales with `values` [states, actions], so logits and any rewards need no tuning."""
    gaps = (values.amax(1, keepdim=True) - values).masked_fill(is_masked(values), 0)
    usual = gaps.sum(1)[gaps.any(1)] / gaps.count_nonzero(1)[gaps.any(1)]
    return _TEMPERATURE * float(usual.median()) if len(usual) else 1.0


class Lessons:
    """The units in which students learn are fixed here, by the teacher's own `examples`."""

    def __init__(self, examples: Examples, actions: Actions, temperature: float | None) -> None:
        self.examples, self._actions = examples, actions
        states, outputs = examples
        self._standardise = Standardiser(states)
        self._scale = ActionScale(outputs, actions) if isinstance(actions, Box) else None
        self.temperature = temperature
        """None for continuous actions, which have no softmax."""
        if actions.counts and not temperature:
            groups = outputs.split(list(actions.counts), 1)
            self.temperature = statistics.median(map(temperature_for, groups))

    def prepare(self, student: nn.Module) -> nn.Module:
        """Declare what a fresh student's outputs mean, by which `distill` chooses its loss."""
        return _giving(student, self._scale.learned if self._scale else self._actions)

    def teach(self, student: nn.Module, more: list[Examples], regret: bool, **options: Any) -> None:
        """Distil the teacher's own examples and `more` into `student`, with `options` as well."""
        states, outputs = zip(self.examples, *more, strict=True)
        if self.temperature:
            options |= {"temperature": self.temperature, "value_weight": VALUE_WEIGHT}
            options |= {"regret_weight": REGRET_WEIGHT if regret else 0}
        targets = self._scale(torch.cat(outputs)) if self._scale else torch.cat(outputs)
        surgery.distill(student, targets, list(map(self._standardise, states)), **options)

    def finished(self, student: nn.Module) -> nn.Module:
        """A copy that takes the environment's observations, and gives its actions."""
        net = self._standardise.folded_into(student)
        if self._scale:
            self._scale.fold_into(net)
        return _giving(net, self._scale.final if self._scale else self._actions)

    @torch.no_grad()
    def error(self, student: nn.Module) -> float:
        """The squared error of a learning student's continuous actions, on the teacher's states."""
        assert self._scale is not None
        states, actions = (part[:: 1 + len(part) // _ERROR_STATES] for part in self.examples)
        outputs = student(self._standardise(states))
        return float(self._scale.learned.cost(self._scale(actions).numpy(), outputs.numpy()).mean())


def _giving(net: nn.Module, actions: Actions) -> nn.Module:
    wrapping_of(net).spaces = replace(wrapping_of(net).spaces, actions=actions)
    return net
