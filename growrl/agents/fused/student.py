"""Compiled distillation: a built-in network learns a teacher's values on stored states."""

import math
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, DTypeLike, NDArray
from torch import nn

from growrl.agents.fused.packing import PackedNetwork
from growrl.errors import GrowrlError
from growrl.kernels import distillation, dqn
from growrl.kernels.layout import Course

_STEPS_AT_ONCE = 200  # Python, and so Ctrl-C, gets a turn between these
_NEGLIGIBLE_PROBABILITY = 1e-15


def _frames(states: NDArray[Any]) -> NDArray[np.uint8]:
    flat = np.ascontiguousarray(states).reshape(len(states), math.prod(states.shape[1:]))
    if states.dtype == np.bool_:
        return np.packbits(flat, axis=1, bitorder="little")
    return flat.view(np.uint8)


def _require_shape(name: str, array: NDArray[Any], shape: tuple[int, ...]) -> None:
    if array.shape != shape:
        raise GrowrlError(f"{name} must have the shape {shape}, not {array.shape}.")


class Lesson:
    """States, (count, *observation), and the teacher's `values` for them, (count, actions).

    The loss is the cross-entropy from softmax(values / temperature) to the softmax of the student's
    outputs, which are therefore logits. `levels`, (count,), adds
    `level_weight * (mean output - level) ** 2`.
    """

    def __init__(
        self,
        states: NDArray[Any],
        values: ArrayLike,
        *,
        temperature: float,
        levels: ArrayLike | None = None,
        level_weight: float = 0.1,
    ) -> None:
        targets = np.array(values, np.float32, order="C")
        _require_shape("values", targets, (len(states), targets.shape[-1]))
        if not temperature > 0:
            raise GrowrlError(f"temperature must be above 0, not {temperature}.")
        targets = torch.softmax(torch.from_numpy(targets) / temperature, 1).numpy()
        targets[targets < _NEGLIGIBLE_PROBABILITY] = 0
        self.count, self.shape, self.dtype = len(states), states.shape[1:], states.dtype
        self.fields: dict[str, Any] = {"frames": _frames(states), "targets": targets}
        self.actions = targets.shape[1]
        if levels is not None:
            levels = np.array(levels, np.float32)
            _require_shape("levels", levels, (len(states),))
            self.fields |= {"levels": levels, "level_weight": level_weight}


class FusedStudent:
    """Trains a packed copy of `net` with `optimizer`, on observations of `shape` and `dtype`.

    As with a learner, call `store` before reading the torch objects and `load` after changing them.
    """

    def __init__(
        self,
        net: nn.Module,
        optimizer: torch.optim.Optimizer,
        shape: tuple[int, ...],
        dtype: DTypeLike,
        *,
        batch_size: int = 128,
    ) -> None:
        if batch_size < 1:
            raise GrowrlError(f"batch_size must be at least 1, not {batch_size}.")
        self.net, self.optimizer, self.batch_size = net, optimizer, batch_size
        self.shape, self.dtype = tuple(shape), np.dtype(dtype)
        self.load()

    def train(self, lesson: Lesson, rows: ArrayLike, rates: ArrayLike) -> NDArray[np.float32]:
        """A step for each of `rates`, on the states `rows[step]`. Returns the loss before each."""
        rows, rates = np.ascontiguousarray(rows, np.int64), np.array(rates, np.float64).ravel()
        self._require_states(lesson.shape, lesson.dtype)
        _require_shape("rows", rows, (len(rates), self.batch_size))
        if lesson.actions != (actions := self._packed.record.actions):
            raise GrowrlError(f"The lesson has {lesson.actions} actions, the student {actions}.")
        if rows.size and not 0 <= rows.min() <= rows.max() < lesson.count:
            raise GrowrlError(f"rows must lie between 0 and {lesson.count - 1}.")
        losses = np.zeros(len(rates), np.float32)
        self._run(rows, learns=True, rates=rates, losses=losses, **lesson.fields)
        if len(rates):
            self._packed.set_learning_rate(float(rates[-1]))
        return losses

    def outputs(self, states: NDArray[Any]) -> NDArray[np.float32]:
        """What the student gives now for `states`, as (len(states), actions)."""
        self._require_states(states.shape[1:], states.dtype)
        outputs = np.zeros((len(states), self._packed.record.actions), np.float32)
        steps = math.ceil(len(states) / self.batch_size)
        rows = np.resize(np.arange(len(states)), (steps, self.batch_size))
        self._run(rows, frames=_frames(states), targets=outputs)
        return outputs

    def act(self, observation: NDArray[Any]) -> int:
        """The greedy action for one observation."""
        self._packed.staged[...] = observation
        return dqn.act(self._packed.record.address)

    def store(self) -> None:
        """Bring the torch network and the optimizer's state up to date."""
        self._packed.store()

    def load(self) -> None:
        """Take over the torch network and optimizer as they are now, structure included."""
        self._packed = PackedNetwork(
            self.net, None, self.optimizer, self.shape, self.dtype, self.batch_size
        )

    def _run(self, rows: NDArray[np.int64], **fields: Any) -> None:
        course = Course(rows=rows, batch_size=self.batch_size, **fields)
        for first in range(0, len(rows), _STEPS_AT_ONCE):
            last = min(first + _STEPS_AT_ONCE, len(rows))
            distillation.study(self._packed.record.address, course.address, first, last)

    def _require_states(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        if (shape, dtype) != (self.shape, self.dtype):
            raise GrowrlError(
                f"The student takes {self.dtype} states of {self.shape}, not {dtype} of {shape}."
            )
