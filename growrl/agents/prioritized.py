"""Prioritised replay (Schaul et al. 2016, the proportional form)."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from growrl.agents.replay import Replay, Transitions
from growrl.kernels.sum_tree import find_leaves, set_leaves

_SMALLEST_ERROR = 1e-6  # so that no transition is shut out for good


class PrioritizedReplay(Replay):
    """Draws a transition in proportion to `|error| ** exponent`; a new one gets the largest so far.

    `importance` gives the exponent of the correcting weights from the number of steps stored.
    """

    def __init__(
        self,
        capacity: int,
        shape: tuple[int, ...],
        dtype: DTypeLike,
        seed: int,
        stacked: bool = False,
        *,
        exponent: float,
        importance: Callable[[int], float],
    ) -> None:
        super().__init__(capacity, shape, dtype, seed, stacked)
        self._exponent, self._importance = exponent, importance
        self._tree = np.zeros(2 << (len(self.flags) - 1).bit_length())
        self._priorities = self._tree[len(self._tree) // 2 :]
        self._largest, self._steps = 1.0, 0

    def add(self, action: int, reward: float, observation: NDArray[Any], terminal: bool) -> None:
        set_leaves(self._tree, np.array([self.newest]), np.array([self._largest]))
        self._steps += 1
        super().add(action, reward, observation, terminal)

    def draw(self, size: int, n_step: int = 1, gamma: float = 0.99) -> Transitions:
        """One slot from each of `size` equal shares of the priority, and weights of at most 1."""
        offsets = np.random.default_rng([self.seed, self.draws]).random(size)
        self.draws += 1
        slots = find_leaves(self._tree, (np.arange(size) + offsets) * (self._tree[1] / size))
        priorities = self._priorities[slots]
        weights = (priorities.min() / priorities) ** self._importance(self._steps)
        return self.follow(slots, n_step, gamma)._replace(weights=weights.astype(np.float32))

    def set_errors(self, slots: NDArray[np.int64], errors: NDArray[Any]) -> None:
        priorities = (np.abs(errors, dtype=np.float64) + _SMALLEST_ERROR) ** self._exponent
        set_leaves(self._tree, slots, priorities)
        self._largest = max(self._largest, float(priorities.max()))

    def state_dict(self) -> dict[str, Any]:
        own = self._priorities[: self.filled], self._largest, self._steps
        return super().state_dict() | {"priorities": own}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        priorities, self._largest, self._steps = state["priorities"]
        self._tree[:] = 0
        set_leaves(self._tree, np.arange(len(priorities)), priorities)

    def _open(self, slot: int) -> None:
        super()._open(slot)
        set_leaves(self._tree, np.array([slot]), np.zeros(1))
