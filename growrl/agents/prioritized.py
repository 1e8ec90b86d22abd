"""Prioritised replay (Schaul et al. 2016, the proportional form)."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from growrl.agents.replay import Replay, Transitions
from growrl.kernels.sampling import fractions
from growrl.kernels.sum_tree import draw_leaves, set_leaf, set_leaves, set_powers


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
        set_leaf(self._tree, self.newest, self._largest)
        self._steps += 1
        super().add(action, reward, observation, terminal)

    def draw(self, size: int, n_step: int = 1, gamma: float = 0.99) -> Transitions:
        """One slot from each of `size` equal shares of the priority, and weights of at most 1."""
        offsets = fractions(self.seed, self.draws, size)
        self.draws += 1
        slots, weights = draw_leaves(self._tree, offsets, float(self._importance(self._steps)))
        return self.follow(slots, n_step, gamma)._replace(weights=weights)

    def set_errors(self, slots: NDArray[np.int64], errors: NDArray[Any]) -> None:
        self._largest = max(self._largest, set_powers(self._tree, slots, errors, self._exponent))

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
        set_leaf(self._tree, slot, 0.0)
