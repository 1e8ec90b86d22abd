"""Gathering states from play, and teaching a student a teacher's choices on them."""

import random
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from growrl import surgery
from growrl.agents.episodes import EpisodeStream
from growrl.agents.evaluation import Act
from growrl.agents.fused import FusedStudent, Lesson, obstacle
from growrl.agents.torch_learner import greedy_action

_BATCH = 128
_EPSILON = 0.03  # so that the states include slips, and how to recover from them
_WARM_UP = 0.15
_VALUE_STATES = 8_192
_CHUNK = 512


def gather(
    act: Act, stream: EpisodeStream, actions: int, frames: int, dice: random.Random
) -> NDArray[Any]:
    """The states, (frames, *observation), that `act` meets from the start of a new episode."""
    stream.next_episode(0)
    states = np.empty((frames, *stream.observation.shape), stream.observation.dtype)
    for frame in range(frames):
        states[frame] = stream.observation
        action = dice.randrange(actions) if dice.random() < _EPSILON else act(stream.observation)
        if any(stream.step(action)[2:]):
            stream.next_episode(0)
    return states


class Classroom:
    """A teacher, and a growing store of states on which students learn to choose as it does."""

    def __init__(self, teacher: nn.Module, temperature: float, seed: int) -> None:
        self._teacher, self._temperature = teacher.eval(), temperature
        self._random = np.random.default_rng(seed)
        self._labelled: list[tuple[NDArray[Any], NDArray[Any]]] = []

    def add(self, gathered: Sequence[NDArray[Any]]) -> None:
        with torch.no_grad():
            for states in gathered:
                values = [self._teacher(chunk) for chunk in torch.from_numpy(states).split(_CHUNK)]
                self._labelled.append((states, torch.cat(values).numpy()))
        self._states, values_so_far = map(np.concatenate, zip(*self._labelled, strict=True))
        self._labelled = [(self._states, values_so_far)]
        self._lesson = Lesson(self._states, values_so_far, temperature=self._temperature)

    def teach(self, net: nn.Module, steps: int, peak_rate: float) -> Act:
        """Train `net` for one cycle of the learning rate. Returns its greedy action.

        Its outputs may now be logits, and no longer values: see `restore_values`.
        """
        states, optimizer = self._states, torch.optim.AdamW(net.parameters())
        if obstacle(net, optimizer, None, states.dtype, "cpu"):
            self._distill(net, states, steps, peak_rate)
            return partial(greedy_action, net.eval(), torch.device("cpu"))
        student = FusedStudent(net, optimizer, states.shape[1:], states.dtype, batch_size=_BATCH)
        progress = (np.arange(steps) + 0.5) / steps
        rates = peak_rate * np.interp(progress, (0, _WARM_UP, 1), (0, 1, 0))
        student.train(self._lesson, self._random.integers(len(states), size=(steps, _BATCH)), rates)
        student.store()
        return student.act

    def restore_values(self, net: nn.Module) -> None:
        """Put `net`'s outputs on the teacher's scale, so that it can go on Q-learning."""
        # Distillation rescales the head and fits the value by least squares, with or without steps.
        rows = self._random.integers(len(self._states), size=_VALUE_STATES)
        self._distill(net, self._states[np.unique(rows)], steps=1, rate=1e-12)

    def _distill(self, net: nn.Module, states: NDArray[Any], steps: int, rate: float) -> None:
        surgery.distill(
            net,
            self._teacher,
            torch.from_numpy(states),
            steps=steps,
            learning_rate=rate,
            temperature=self._temperature,
            value_weight=0.0,
            seed=int(self._random.integers(2**31)),
        )
