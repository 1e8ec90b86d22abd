"""PPO's speed beside Stable-Baselines3's, and how the cost of prioritised replay grows with size.

One thread each, interleaved, medians. About a minute. Needs the `sb3` extra.
"""

import statistics
import time
from collections.abc import Callable
from contextlib import closing

import numpy as np
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn

from growrl.agents.prioritized import PrioritizedReplay
from growrl.runs.assembly import assemble, isolated_torch
from growrl.runs.recipes import resolve

ROUNDS, ROLLOUTS, DRAWS = 7, 4, 2_000


class Trunk(BaseFeaturesExtractor):
    """The recipe's two shared layers, which SB3 can only express as a feature extractor."""

    def __init__(self, space):
        super().__init__(space, 128)
        self.layers = nn.Sequential(nn.Linear(4, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU())

    def forward(self, observations):
        return self.layers(observations)


def median_seconds(*jobs: Callable[[], object]) -> list[float]:
    """Each job's median time. The first round warms up, and does not count."""
    times = [[] for _ in jobs]
    for _ in range(ROUNDS + 1):
        for job, own in zip(jobs, times, strict=True):
            began = time.perf_counter()
            job()
            own.append(time.perf_counter() - began)
    return [statistics.median(own[1:]) for own in times]


def ppo() -> None:
    settings = resolve({"env": "CartPole-v1", "recipe": "ppo"})
    frames = ROLLOUTS * settings.frames_per_stretch
    with isolated_torch(settings), closing(assemble(settings)) as parts:
        theirs = PPO(
            "MlpPolicy",
            make_vec_env(settings.env, settings.environments, seed=0),
            learning_rate=settings.learning_rate,
            n_steps=settings.rollout_steps,
            batch_size=settings.batch_size,
            n_epochs=settings.passes,
            policy_kwargs={"features_extractor_class": Trunk, "net_arch": []},
            device="cpu",
            seed=0,
        )  # its other defaults are the recipe's
        ours, sb3 = median_seconds(
            lambda: parts.agent.advance(parts.agent.frame + frames),
            lambda: theirs.learn(frames, reset_num_timesteps=False),
        )
    rates = f"{frames / ours:,.0f} frames/s, SB3 {frames / sb3:,.0f}"
    print(f"PPO on CartPole: {rates}: {sb3 / ours:.2f}x")


def draws(capacity: int) -> Callable[[], None]:
    replay = PrioritizedReplay(capacity, (1,), np.float32, 0, exponent=0.6, importance=lambda _: 1)
    observation, errors = np.zeros(1, np.float32), np.random.default_rng(0).random(capacity)
    replay.begin(observation)
    for _ in range(capacity):
        replay.add(0, 0.0, observation, False)
    replay.set_errors(np.arange(capacity), errors)

    def job() -> None:
        for _ in range(DRAWS):
            slots = replay.draw(160).starts
            replay.set_errors(slots, errors[slots])

    return job


def prioritized() -> None:
    small, large = (1e6 * s / DRAWS for s in median_seconds(draws(100_000), draws(1_000_000)))
    print(
        f"Prioritised replay, drawing and updating 160: {small:.0f} us at 100,000 and "
        f"{large:.0f} us at 1M: {large / small:.2f}x for ten times the size"
    )


if __name__ == "__main__":
    torch.set_num_threads(1)
    ppo()
    prioritized()
