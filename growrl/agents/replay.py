"""Experience replay that holds each observation once, and boolean ones as bits."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import DTypeLike, NDArray

from growrl.errors import GrowrlError
from growrl.kernels.sampling import OPEN, STEP, TERMINAL, draw, follow

_BYTES_BESIDE_A_FRAME = 7


class Batch(NamedTuple):
    """Transitions whose targets are `returns + discounts * value(next_inputs)`."""

    inputs: torch.Tensor  # (batch, *observation)
    actions: torch.Tensor  # (batch,)
    returns: torch.Tensor  # (batch,)
    discounts: torch.Tensor  # (batch,), zero after a terminal step
    next_inputs: torch.Tensor  # (batch, *observation)


def replay_bytes(capacity: int, shape: tuple[int, ...], dtype: DTypeLike) -> int:
    """The memory that a `Replay` with these arguments takes."""
    cells, dtype = math.prod(shape), np.dtype(dtype)
    frame = math.ceil(cells / 8) if dtype == np.bool_ else cells * dtype.itemsize
    return (capacity + 1) * (frame + _BYTES_BESIDE_A_FRAME)


class Replay:
    """A ring of slots, each an observation with the action and reward that followed it.

    Call `begin` with an episode's first observation and `add` after each step. The last observation
    of a truncated episode takes a slot of its own, so that the learner can bootstrap from it.
    """

    def __init__(self, capacity: int, shape: tuple[int, ...], dtype: DTypeLike, seed: int) -> None:
        self.shape, self.dtype, self.seed = shape, np.dtype(dtype), seed
        self.packed = self.dtype == np.bool_
        slots, cells = capacity + 1, math.prod(shape)
        self.frames: NDArray[Any] = (
            np.zeros((slots, math.ceil(cells / 8)), np.uint8)
            if self.packed
            else np.zeros((slots, cells), self.dtype)
        )
        self.actions = np.zeros(slots, np.int16)
        self.rewards = np.zeros(slots, np.float32)
        self.flags = np.full(slots, OPEN, np.uint8)
        self.newest = 0  # the slot of the latest observation
        self.filled = 1  # slots in use
        self.draws = 0  # batches sampled so far: the counter of `kernels.sampling.draw`

    def begin(self, observation: NDArray[Any]) -> None:
        """Store the first observation of an episode."""
        if self.flags[self.newest - 1] == STEP:
            self._advance()
        self._write(observation)

    def add(self, action: int, reward: float, observation: NDArray[Any], terminal: bool) -> None:
        """Store a step from the latest observation to `observation`."""
        slot = self.newest
        self.actions[slot] = action
        self.rewards[slot] = reward
        self.flags[slot] = TERMINAL if terminal else STEP
        self._advance()
        self._write(observation)

    def sample(
        self, size: int, n_step: int = 1, gamma: float = 0.99, device: torch.device | None = None
    ) -> Batch:
        """`size` transitions, drawn uniformly with replacement."""
        if self.flags[self.newest - 1] == OPEN and not self.flags.any():
            raise GrowrlError("The replay holds no transition yet. Add one before sampling.")
        starts, ends = np.empty((2, size), np.int64)
        returns, discounts = np.empty((2, size), np.float32)
        draw(self.flags, self.filled, self.seed, self.draws, starts)
        self.draws += 1
        follow(self.flags, self.rewards, n_step, gamma, starts, ends, returns, discounts)
        actions = self.actions[starts].astype(np.int64)
        arrays = self.observations(starts), actions, returns, discounts, self.observations(ends)
        return Batch(*(torch.as_tensor(array, device=device) for array in arrays))

    def observations(self, slots: NDArray[np.int64]) -> NDArray[Any]:
        """The observations in `slots`, as (len(slots), *shape)."""
        rows = self.frames[slots]
        if self.packed:
            cells = math.prod(self.shape)
            rows = np.unpackbits(rows, axis=1, count=cells, bitorder="little").view(np.bool_)
        return rows.reshape(len(slots), *self.shape)

    def state_dict(self) -> dict[str, Any]:
        arrays = {name: array[: self.filled] for name, array in self._arrays().items()}
        return {**arrays, "newest": self.newest, "draws": self.draws}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore in place: a compiled learner keeps references to the arrays."""
        self.filled, self.newest, self.draws = len(state["flags"]), state["newest"], state["draws"]
        for name, array in self._arrays().items():
            array[: self.filled] = state[name]
        self.flags[self.filled :] = OPEN

    def _arrays(self) -> dict[str, NDArray[Any]]:
        return {name: getattr(self, name) for name in ("frames", "actions", "rewards", "flags")}

    def _advance(self) -> None:
        slot = self.newest + 1
        if slot == len(self.flags):
            slot = 0
        elif slot == self.filled:
            self.filled += 1
        self.newest = slot
        self.flags[slot] = OPEN

    def _write(self, observation: NDArray[Any]) -> None:
        self.frames[self.newest] = (
            np.packbits(observation, axis=None, bitorder="little")
            if self.packed
            else observation.ravel()
        )
