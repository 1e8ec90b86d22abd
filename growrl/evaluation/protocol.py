"""The conditions under which a policy is played, and the validation and test that they define."""

import math
import random
import statistics
import time
from collections import deque
from dataclasses import dataclass, field
from typing import Any, Self

from pydantic import Field

from growrl.agents.environments import Act, Environment, actions_in, make_environment, play
from growrl.agents.names import Preprocessing, environment_id
from growrl.agents.seeds import EpisodeSeeds, part_seed
from growrl.evaluation.settings import EnvironmentSettings
from growrl.options import MOST_EPISODES, Count
from growrl.plugins import name_of

CONDITIONS = (
    "episode_limit",
    "frame_skip",
    "preprocessing",
    "env_kwargs",
    "frame_stack",
    "time_feature",
)
"""The settings that shape the environment, besides its id."""

_FEWEST_EPISODES = 2  # a standard error needs two


@dataclass(frozen=True)
class Evaluation:
    """The returns of some episodes, and the frames and seconds that they took."""

    returns: tuple[float, ...]
    frames: int
    seconds: float = field(default=0.0, compare=False, repr=False, kw_only=True)

    @property
    def mean(self) -> float:
        return statistics.fmean(self.returns)

    @property
    def sem(self) -> float | None:
        """The standard error of the mean over episodes; one episode has none."""
        if len(self.returns) < 2:
            return None
        return statistics.stdev(self.returns) / math.sqrt(len(self.returns))


class Protocol(EnvironmentSettings):
    """The test episodes that a policy plays."""

    episodes: Count = Field(default=100, ge=1, le=MOST_EPISODES)
    """Test episodes (default: as many as the policy's own test had, else 100)."""
    seed: Count = Field(default=0, ge=0, lt=2**32)
    """Play the test episodes of the run with this seed (default: the policy's own)."""
    epsilon: float = Field(default=0.0, ge=0, le=1)
    """The share of random actions (default: as in the policy's own test, else none)."""
    episode_limit: Count | None = Field(default=None, ge=1)
    """Frames after which an episode is cut (default: as in the policy's own test)."""
    frame_skip: Count = Field(default=1, ge=1, le=100)
    """On Atari, emulator frames to an action (default: as in the policy's own test)."""
    preprocessing: Preprocessing = "release-1"
    """On Atari, how screens become frames (default: as the policy learned)."""

    @classmethod
    def of(cls, settings: Any) -> Self:
        """The test of a run."""
        shared = settings.model_dump(include={"env", "seed", *CONDITIONS})
        return cls(episodes=settings.test_episodes, epsilon=settings.evaluation_epsilon, **shared)

    @property
    def env_name(self) -> str:
        return name_of(self.env)

    def make_environment(self, render_mode: str | None = None) -> Environment:
        conditions = self.model_dump(include=set(CONDITIONS))
        return make_environment(self.env, render_mode=render_mode, **conditions)

    def play_validation(
        self,
        act: Act,
        env: Environment,
        episodes: int,
        *,
        first: int = 0,
        frame_allowance: float = math.inf,
    ) -> Evaluation:
        """Play validation episodes `first`, `first + 1`, and so on. No test ever plays these.

        After the second, no episode starts that would, at the mean length so far, overrun
        `frame_allowance`. None is cut short for it, so every return is a whole episode's.
        """
        seeds, returns, frames = EpisodeSeeds(self.seed, "validation"), list[float](), 0
        began = time.perf_counter()
        for played in range(episodes):
            if played >= _FEWEST_EPISODES and frames + frames / played > frame_allowance:
                break
            seed = seeds[first + played]
            score, length = _outcome(self._exploring(act, env, seed), env, seed)
            returns.append(score)
            frames += length
        return Evaluation(tuple(returns), frames, seconds=time.perf_counter() - began)

    def play_test(self, act: Act, env: Environment) -> "PolicyEvaluation":
        """Play the test episodes. Their result is reported, and must never choose anything."""
        seeds = EpisodeSeeds(self.seed, "test")
        act = self._exploring(act, env, part_seed(self.seed, "test exploration"))
        began = time.perf_counter()
        outcomes = [_outcome(act, env, seeds[episode]) for episode in range(self.episodes)]
        returns, lengths = zip(*outcomes, strict=True)
        return PolicyEvaluation(returns, sum(lengths), self, seconds=time.perf_counter() - began)

    def _exploring(self, act: Act, env: Environment, seed: int) -> Act:
        if not self.epsilon:
            return act
        return actions_in(env).exploring(act, self.epsilon, random.Random(seed))


@dataclass(frozen=True)
class PolicyEvaluation(Evaluation):
    """The `returns` of a policy's test episodes, with their `mean` and its standard error `sem`."""

    protocol: Protocol

    def as_info(self) -> dict[str, Any]:
        """The entries of a policy's `info` from which `protocol_for` rebuilds this test."""
        protocol = self.protocol
        test = {"seed": protocol.seed, "episodes": protocol.episodes}
        test |= protocol.model_dump(include={"epsilon"}, exclude_defaults=True)
        return {
            # A file names no code, so whoever gave a function has to give it again.
            **({} if callable(protocol.env) else {"env": environment_id(protocol.env)}),
            **protocol.model_dump(include=set(CONDITIONS), exclude_defaults=True),
            "test": test | {"return_mean": self.mean, "return_sem": self.sem},
        }


def _outcome(act: Act, env: Environment, seed: int) -> tuple[float, int]:
    """The return and the length of one episode."""
    return deque(play(act, env, seed), maxlen=1).pop()[:2]
