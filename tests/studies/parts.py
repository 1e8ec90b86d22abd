"""An environment and a network that go wrong on cue. Importing this registers the environment."""

import itertools
import os
import signal
from pathlib import Path

import gymnasium as gym
from torch import nn

_steps = itertools.count()


class Mortal(gym.Wrapper):
    """CartPole. Past its process's 300th step, it sends the signal that a file `signal` names."""

    def step(self, action):
        if next(_steps) > 300 and Path("signal").exists():
            try:
                Path("signal").rename("sent")
            except FileNotFoundError:
                pass  # another process was first
            else:
                os.kill(os.getpid(), signal.Signals[Path("sent").read_text()])
        return super().step(action)


class Brittle(nn.Module):
    """It passes the checks of a study, and raises in its first update while `broken` exists."""

    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(4, 8), nn.Linear(8, 2)

    def forward(self, observations):
        if len(observations) > 4 and Path("broken").exists():
            raise ZeroDivisionError("the network broke")
        return self.head(self.body(observations).relu())


gym.register("Mortal-v0", lambda: Mortal(gym.make("CartPole-v1")))
