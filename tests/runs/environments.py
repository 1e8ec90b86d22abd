"""Importing this registers `Poisoned-v0`: CartPole whose rewards turn NaN after 300 frames."""

import gymnasium as gym


def poisoned():
    frames = iter(range(300))
    env = gym.make("CartPole-v1")
    return gym.wrappers.TransformReward(
        env, lambda r: r if next(frames, None) is not None else float("nan")
    )


gym.register("Poisoned-v0", poisoned)
