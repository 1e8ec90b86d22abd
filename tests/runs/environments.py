"""Importing this registers two variants of CartPole."""

import itertools

import gymnasium as gym
from gymnasium.wrappers import TransformReward


def poisoned():
    """Its rewards turn NaN after 300 frames."""
    frames = itertools.count()
    return TransformReward(
        gym.make("CartPole-v1"), lambda r: r if next(frames) < 300 else float("nan")
    )


def varied():
    """Its rewards depend on the pole's angle."""
    env = gym.make("CartPole-v1")
    return TransformReward(env, lambda r: r - abs(env.unwrapped.state[2]))


gym.register("Poisoned-v0", poisoned)
gym.register("Varied-v0", varied)
