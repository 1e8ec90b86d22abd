"""The settings of one distillation, and the hook through which compiled code may carry it out."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

_WARM_UP = 0.15
_LEARNING_RATE = 6e-3


@dataclass(frozen=True, kw_only=True)
class Course:
    """The settings of one distillation: see `distill`."""

    steps: int
    batch_size: int = 128
    learning_rate: float | None
    temperature: float
    value_weight: float
    states: int

    @property
    def peak(self) -> float:
        return self.learning_rate or _LEARNING_RATE

    def rates(self) -> list[float]:
        """The learning rate of each step: one cycle, up and down."""
        shares = ((step + 0.5) / self.steps for step in range(self.steps))
        return [self.peak * min(t / _WARM_UP, (1 - t) / (1 - _WARM_UP)) for t in shares]


Tutor = Callable[[nn.Module, Tensor, Tensor, Course, torch.Generator], bool]
"""Takes a course's steps faster than torch would, given the states and the teacher's values.

If it does not cover the network it changes nothing, and returns False.
"""
