"""Improving a finished student by its own return, with its teacher's action values as the critic.

Distillation asks which action the teacher would take. A small student cannot always follow, and
does better to steer towards the states in which it plays well itself, which only its return shows.
This is a policy gradient with generalised advantage estimation (Schulman et al. 2016). The
teacher's values give its expected part exactly, as in Q-Prop (Gu et al. 2017), so that only the
teacher's errors about this student have to be sampled.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

from growrl import surgery
from growrl.agents.environments import Environment, observations_in
from growrl.agents.episodes import EpisodeStream
from growrl.agents.fused import LogitLearner
from growrl.agents.seeds import EpisodeSeeds
from growrl.format.encoding import Array

_ROLLOUT, _BATCH, _PASSES = 20_000, 128, 2
_DISCOUNT, _LAMBDA = 0.99, 0.95
_LEARNING_RATE = 2e-3
# These three are in units of the temperature of distillation.
_EXPLORING_TEMPERATURE = 0.7
_STEP = 0.05  # An advantage of one temperature is to move this much probability.
_WIDEST_GAP = 50  # An action that the teacher masks as illegal must not outweigh all others.


class Rollout(NamedTuple):
    """Consecutive frames. `states` has one more, which follows the last."""

    states: Array
    chances: Array
    """[frames, actions], with which the student chose."""
    actions: Array
    rewards: Array
    terminal: Array
    truncated: Array


def reinforced(
    student: nn.Module,
    critic: Callable[[Array], Array],
    env: Environment,
    frames: int,
    temperature: float,
    seed: int,
) -> nn.Module:
    """A copy of `student` that has learned for `frames` frames. Its masks stay as they are.

    Raises `UncoveredError` if the compiled learner cannot train it.
    """
    net, generator = surgery.copy_of(student), np.random.default_rng(seed)
    _scale_outputs(net, 1 / (_EXPLORING_TEMPERATURE * temperature))
    learner = LogitLearner(net, *observations_in(env), _BATCH)
    stream = EpisodeStream(env, EpisodeSeeds(seed, "training"))
    for done in range(0, frames, _ROLLOUT):
        length = min(_ROLLOUT, frames - done)
        rollout = _play(learner, stream, length, generator)
        values = critic(rollout.states)
        values = np.maximum(values, values.max(1, keepdims=True) - _WIDEST_GAP * temperature)
        wanted = rollout.chances + _STEP / temperature * policy_gradient(rollout, values)
        rows = generator.integers(length, size=(math.ceil(_PASSES * length / _BATCH), _BATCH))
        learner.learn(rollout.states, wanted, rows, _LEARNING_RATE * (1 - done / frames))
    learner.store()
    _scale_outputs(net, _EXPLORING_TEMPERATURE * temperature)
    return net


def policy_gradient(rollout: Rollout, values: Array) -> Array:
    """The slope of the return along each logit, [frames, actions], given the critic's `values`."""
    chances, frames = rollout.chances, np.arange(len(rollout.actions))
    expected = np.append((chances * values[:-1]).sum(1), values[-1].max())
    errors = rollout.rewards + _DISCOUNT * expected[1:] * ~rollout.terminal
    errors -= values[frames, rollout.actions]
    errors[rollout.truncated & ~rollout.terminal] = 0  # What would have followed is not known.
    decays = _DISCOUNT * _LAMBDA * ~(rollout.terminal | rollout.truncated)
    for frame in frames[-2::-1]:
        errors[frame] += decays[frame] * errors[frame + 1]
    taken = np.eye(chances.shape[1])[rollout.actions]
    sampled = (taken - chances) * (errors - errors.mean())[:, None]
    gradient: Array = chances * (values[:-1] - expected[:-1, None]) + sampled
    return gradient


def _play(
    learner: LogitLearner, stream: EpisodeStream, frames: int, generator: np.random.Generator
) -> Rollout:
    first = stream.observation
    states, logits, steps = np.empty((frames + 1, *first.shape), first.dtype), [], []
    # The largest of the logits plus Gumbel noise is a draw from their softmax.
    for frame, noise in enumerate(generator.gumbel(size=(frames, len(learner.logits(first))))):
        states[frame] = stream.observation
        logits.append(learner.logits(stream.observation))
        action = int((logits[-1] + noise).argmax())
        _, reward, terminal, truncated = stream.step(action)
        steps.append((action, reward, bool(terminal), bool(truncated)))
        if terminal or truncated:
            stream.next_episode(frame)
    states[frames] = stream.observation
    chances = torch.from_numpy(np.array(logits)).softmax(1).numpy()
    return Rollout(states, chances, *map(np.array, zip(*steps, strict=True)))


def _scale_outputs(net: nn.Module, factor: float) -> None:
    *_, head = (module for module in net.modules() if isinstance(module, nn.Linear))
    for parameter in head.parameters():
        parameter.data *= factor
