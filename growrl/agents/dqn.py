"""The DQN loop: act, store, learn, and keep the target network up to date."""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import astuple, dataclass
from typing import Any

from numpy.typing import NDArray

from growrl.agents.agent import Agent
from growrl.agents.episodes import Episode, EpisodeStream
from growrl.agents.learner import Learner
from growrl.agents.replay import Replay
from growrl.agents.rewards import RewardScale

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


@dataclass
class Variations:
    """Departures from plain DQN."""

    behave: Callable[[NDArray[Any]], int] | None = None  # in place of the greedy action
    reward_scale: RewardScale | None = None  # applied to rewards as they are stored
    after_episode: Callable[[], Iterator[float]] | None = None  # all the learning; yields losses


class DqnAgent(Agent):
    """`base_rate` reads the optimizer's learning rate."""

    def __init__(
        self,
        stream: EpisodeStream,
        actions: int,
        replay: Replay,
        learner: Learner,
        pace: Pace,
        base_rate: Callable[[], float],
        seed: int,
        variations: Variations | None = None,
    ) -> None:
        self.stream, self.replay, self.learner, self.pace = stream, replay, learner, pace
        self._actions, self._read_rate = actions, base_rate
        self._random = random.Random(seed)
        self._variations = variations or Variations()
        self._behave = self._variations.behave or learner.act
        self._base_rate = base_rate()
        self._apply_rate()
        replay.begin(stream.observation)

    def advance(self, frame: int, episode: int | None = None) -> list[Episode]:
        stream, replay, pace = self.stream, self.replay, self.pace
        scale, after_episode = self._variations.reward_scale, self._variations.after_episode
        ended = []
        while self.frame < frame and self.episodes != episode:
            action = self._explore(stream.observation)
            observation, reward, terminal, truncated = stream.step(action)
            replay.add(action, scale(reward) if scale else reward, observation, terminal)
            self.frame += 1
            if self.frame % _RATE_EVERY == 0:
                self._apply_rate()
            if self.frame > pace.learning_starts:
                if after_episode is None:
                    if self.frame % pace.update_every == 0:
                        self._learned(self.learner.update())
                elif terminal or truncated:
                    for loss in after_episode():
                        self._learned(loss)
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
        return figures | self._take_loss("losses/td_loss")

    def state_dict(self) -> dict[str, Any]:
        scale = self._variations.reward_scale
        return super().state_dict() | {
            "rewards": scale and astuple(scale),
            "random": self._random.getstate(),
            "stream": self.stream.state_dict(),
            "replay": self.replay.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        if state["rewards"]:
            self._variations.reward_scale = RewardScale(*state["rewards"])
        self._random.setstate(state["random"])
        self.stream.load_state_dict(state["stream"])
        self.replay.load_state_dict(state["replay"])

    def close(self) -> None:
        self.stream.close()

    def _explore(self, observation: NDArray[Any]) -> int:
        draw, pace = self._random.random, self.pace
        if self.frame < pace.learning_starts or draw() < pace.epsilon(self.frame):
            return int(draw() * self._actions)
        return self._behave(observation)

    def _learned(self, loss: float) -> None:
        self._count_update(loss)
        if self.updates % self.pace.target_every == 0:
            self.learner.update_target(self.pace.target_tau)

    def _rate(self) -> float:
        return self._base_rate * self.pace.rate_factor(self.frame - self.frame % _RATE_EVERY)

    def _apply_rate(self) -> None:
        self.learner.set_learning_rate(self._rate())
