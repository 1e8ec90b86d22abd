"""The DQN loop: act, store, learn, and keep the target network up to date."""

import math
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from growrl.agents.agent import DivergedError
from growrl.agents.episodes import Episode, EpisodeStream
from growrl.agents.learner import Learner
from growrl.agents.replay import Replay

_RATE_EVERY = 100  # frames between changes of a decaying learning rate


@dataclass(frozen=True)
class Pace:
    """When the loop does what. `epsilon` and `rate_factor` are functions of the frame."""

    learning_starts: int  # frames of random play before the first update
    update_every: int  # frames
    target_every: int  # updates
    target_tau: float
    epsilon: Callable[[int], float]
    rate_factor: Callable[[int], float]  # multiplies the rate that the tracker and scheduler set


class DqnAgent:
    """See `growrl.agents.agent.Agent`. `base_rate` reads the optimizer's learning rate."""

    def __init__(
        self,
        stream: EpisodeStream,
        actions: int,
        replay: Replay,
        learner: Learner,
        pace: Pace,
        base_rate: Callable[[], float],
        seed: int,
    ) -> None:
        self.stream, self.replay, self.learner, self.pace = stream, replay, learner, pace
        self.frame = self.episodes = self.updates = 0
        self._actions, self._read_rate = actions, base_rate
        self._random = random.Random(seed)
        self._loss_sum, self._losses = 0.0, 0
        self._base_rate = base_rate()
        self._apply_rate()
        replay.begin(stream.observation)

    def advance(self, frame: int, episode: int | None = None) -> list[Episode]:
        stream, replay, pace = self.stream, self.replay, self.pace
        ended = []
        while self.frame < frame and self.episodes != episode:
            action = self._explore(stream.observation)
            observation, reward, terminal, truncated = stream.step(action)
            replay.add(action, reward, observation, terminal)
            self.frame += 1
            if self.frame % _RATE_EVERY == 0:
                self._apply_rate()
            if self.frame > pace.learning_starts and self.frame % pace.update_every == 0:
                self._learn()
            if terminal or truncated:
                ended.append(stream.next_episode(self.frame))
                replay.begin(stream.observation)
                self.episodes += 1
        return ended

    def act(self, observation: NDArray[Any]) -> int:
        return self.learner.act(observation)

    @contextmanager
    def paused(self) -> Iterator[None]:
        self.learner.set_learning_rate(self._base_rate)
        self.learner.store()
        yield
        self._base_rate = self._read_rate()
        self.learner.load()
        self._apply_rate()

    def take_statistics(self) -> dict[str, float]:
        figures = {"charts/epsilon": self.pace.epsilon(self.frame)}
        figures["charts/learning_rate"] = self._rate()
        if self._losses:
            figures["losses/td_loss"] = self._loss_sum / self._losses
        self._loss_sum, self._losses = 0.0, 0
        return figures

    def state_dict(self) -> dict[str, Any]:
        return {
            "counts": (self.frame, self.episodes, self.updates),
            "loss": (self._loss_sum, self._losses),
            "random": self._random.getstate(),
            "stream": self.stream.state_dict(),
            "replay": self.replay.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.frame, self.episodes, self.updates = state["counts"]
        self._loss_sum, self._losses = state["loss"]
        self._random.setstate(state["random"])
        self.stream.load_state_dict(state["stream"])
        self.replay.load_state_dict(state["replay"])

    def close(self) -> None:
        self.stream.close()

    def _explore(self, observation: NDArray[Any]) -> int:
        draw, pace = self._random.random, self.pace
        if self.frame < pace.learning_starts or draw() < pace.epsilon(self.frame):
            return int(draw() * self._actions)
        return self.learner.act(observation)

    def _learn(self) -> None:
        loss = self.learner.update()
        if not math.isfinite(loss):
            raise DivergedError(f"The loss became {loss} at frame {self.frame:,}")
        self._loss_sum += loss
        self._losses += 1
        self.updates += 1
        if self.updates % self.pace.target_every == 0:
            self.learner.update_target(self.pace.target_tau)

    def _rate(self) -> float:
        return self._base_rate * self.pace.rate_factor(self.frame - self.frame % _RATE_EVERY)

    def _apply_rate(self) -> None:
        self.learner.set_learning_rate(self._rate())
