"""A network and its twin, which learn from the same batches and take turns to act."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from growrl.agents.learner import Learner
from growrl.agents.replay import Transitions


class Twins:
    """A network that only watches another's play learns worse, so each acts in every other episode.

    The one that acts also sets the replay's priorities, and has its loss reported.
    """

    update: Callable[..., float] = Learner.update
    sweep: Callable[..., Iterator[float]] = Learner.sweep

    def __init__(self, learners: list[Learner], episodes: Callable[[], int]) -> None:
        self._learners, self._episodes = learners, episodes
        self.replay, self.rule = learners[0].replay, learners[0].rule

    def learn(self, batch: Transitions) -> tuple[float, NDArray[np.float32]]:
        return [learner.learn(batch) for learner in self._learners][self._episodes() % 2]

    def act(self, observation: NDArray[Any], noisy: bool = False) -> int:
        return self._learners[self._episodes() % 2].act(observation, noisy)

    def update_target(self, tau: float) -> None:
        for learner in self._learners:
            learner.update_target(tau)
