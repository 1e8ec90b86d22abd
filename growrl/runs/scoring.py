"""Scoring a policy file on test episodes. A run's summary and `growrl evaluate` both use this."""

import random
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from pydantic import Field

from growrl.agents import evaluation
from growrl.agents.atari import atari_spec
from growrl.agents.environments import Environment, dimensions, make_environment
from growrl.agents.evaluation import Act, Evaluation, exploring
from growrl.agents.names import Preprocessing, environment_id, short_name
from growrl.agents.seeds import EpisodeSeeds, part_seed
from growrl.errors import GrowrlError, within
from growrl.files import PathLike, search_working_folder
from growrl.format.signature import take_apart
from growrl.options import MOST_EPISODES, Count, Options, capped
from growrl.runs.folder import policy_path
from growrl.runs.settings import Settings
from growrl.runtime import Policy, load_policy

_CONDITIONS = ("episode_limit", "frame_skip", "preprocessing")


class Protocol(Options):
    """The test episodes that a policy plays."""

    env: str
    """A MinAtar game or a Gymnasium id (default: the one that the policy names)."""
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
    def of(cls, settings: Settings) -> Self:
        """The test of a run."""
        shared = settings.model_dump(include={"env", "seed", *_CONDITIONS})
        return cls(episodes=settings.test_episodes, epsilon=settings.evaluation_epsilon, **shared)

    def make_environment(self, render_mode: str | None = None) -> Environment:
        conditions = self.model_dump(include=set(_CONDITIONS))
        return make_environment(self.env, render_mode=render_mode, **conditions)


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
            "env": environment_id(protocol.env),
            **protocol.model_dump(include=set(_CONDITIONS), exclude_defaults=True),
            "test": test | {"return_mean": self.mean, "return_sem": self.sem},
        }


def protocol_for(policy: Policy, path: Path, given: Mapping[str, Any]) -> Protocol:
    """The test that the policy in `path` records, with `given` settings in place of its own."""
    info = policy.info
    test = info["test"] if isinstance(info.get("test"), Mapping) else {}
    stored = {key: info[key] for key in ("env", *_CONDITIONS) if key in info}
    stored |= {key: test[key] for key in ("seed", "episodes", "epsilon") if key in test}
    if "env" not in stored | dict(given):
        raise GrowrlError(f"{path} names no environment. Give one, as in --env breakout.")
    with within(path):
        own = Protocol(**{"env": given.get("env"), **capped(stored)})
    # Gymnasium imports the module in an id such as "module:Name-v0", and a file may not ask that.
    if ":" in own.env and "env" not in given:
        raise GrowrlError(
            f"{path} names an environment that would import a module. "
            f"If you trust it, pass --env {own.env!r}."
        )
    protocol = own.replace(**given)
    if _game(protocol.env) != _game(own.env):
        raise GrowrlError(
            f"{path} is a policy for {short_name(own.env)}, not for {protocol.env}. "
            "Leave out --env, or give another file."
        )
    return protocol


def open_environment(
    policy: Policy, path: Path, protocol: Protocol, render_mode: str | None = None
) -> Environment:
    """The protocol's environment, checked to fit the policy in `path`."""
    env = protocol.make_environment(render_mode)
    shape, _, actions = dimensions(env)
    problem = None
    if shape not in (policy.observation_shape, policy.env_observation_shape):
        problem = f"takes observations of {policy.observation_shape}, not {shape}"
    elif (outputs := _count_actions(policy, env)) != actions:
        problem = f"has {outputs} actions, not {actions}"
    if problem:
        env.close()
        raise GrowrlError(
            f"{path} does not fit {protocol.env}: it {problem}. Give the --env that it learned."
        )
    return env


def _count_actions(policy: Policy, env: Environment) -> int:
    outputs, _ = take_apart(policy.q_values(env.reset(seed=0)[0][None]))
    return int(outputs[0].shape[-1])


def evaluate(source: PathLike, **settings: Any) -> PolicyEvaluation:
    """Play a policy file, or a run folder's policy, on test episodes.

    With no settings this repeats the test that the file records. They are `env`, `episodes`,
    `seed`, `epsilon` and the others of `growrl evaluate --help`.
    """
    search_working_folder()
    path = policy_path(source)
    policy = load_policy(path)
    protocol = protocol_for(policy, path, settings)
    with closing(open_environment(policy, path, protocol)) as env:
        return score_actions(policy.best, env, protocol)


def score_actions(act: Act, env: Environment, protocol: Protocol) -> PolicyEvaluation:
    """Play `act` on the protocol's test episodes, in `env`."""
    dice = random.Random(part_seed(protocol.seed, "test exploration"))
    explore = exploring(act, dimensions(env)[2], protocol.epsilon, dice)
    played = evaluation.evaluate(
        explore, env, EpisodeSeeds(protocol.seed, "test"), protocol.episodes
    )
    return PolicyEvaluation(played.returns, played.frames, protocol)


def _game(env: str) -> str:
    """The environment without its module or version: a policy may play any version that fits."""
    if spec := atari_spec(env):
        return f"ALE/{spec.kwargs['game']}"
    return environment_id(env).rpartition(":")[2].rsplit("-v", 1)[0]
