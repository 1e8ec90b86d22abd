"""Gathering states from play, and teaching a student a teacher's choices on them."""

import random
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from growrl.agents.episodes import EpisodeStream
from growrl.agents.evaluation import Act, exploring
from growrl.agents.fused import compile_distillation, greedy_actor
from growrl.surgery import distill

_EPSILON = 0.03  # so that the states include slips, and how to recover from them
_VALUE_WEIGHT = 0.01  # enough to keep the values' scale, and little of the student's capacity
_CHUNK = 512


def gather(
    act: Act, stream: EpisodeStream, actions: int, frames: int, dice: random.Random
) -> NDArray[Any]:
    """The states, (frames, *observation), that `act` meets from the start of a new episode."""
    explore = exploring(act, actions, _EPSILON, dice)
    stream.next_episode(0)
    states = np.empty((frames, *stream.observation.shape), stream.observation.dtype)
    for frame in range(frames):
        states[frame] = stream.observation
        if any(stream.step(explore(stream.observation))[2:]):
            stream.next_episode(0)
    return states


class Classroom:
    """A teacher, and a growing store of states on which students learn to choose as it does."""

    def __init__(self, teacher: nn.Module, temperature: float, seed: int) -> None:
        self._teacher, self._temperature = teacher.eval(), temperature
        self._random = np.random.default_rng(seed)
        self._states: list[torch.Tensor] = []
        self._values: list[torch.Tensor] = []

    def add(self, states: NDArray[Any]) -> None:
        self._states.append(torch.from_numpy(states))
        with torch.no_grad():
            self._values += map(self._teacher, self._states[-1].split(_CHUNK))

    def teach(self, net: nn.Module, steps: int, peak_rate: float) -> Act:
        """Train `net` for one cycle of the learning rate. Returns its greedy action."""
        values, seed = torch.cat(self._values), int(self._random.integers(2**31))
        compile_distillation(net)
        distill(
            net,
            values,
            self._states,
            steps=steps,
            learning_rate=peak_rate,
            temperature=self._temperature,
            value_weight=_VALUE_WEIGHT,
            seed=seed,
        )
        state = self._states[0][0].numpy()
        return greedy_actor(net, state.shape, state.dtype)
