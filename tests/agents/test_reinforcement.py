"""A student that learns from its own return, with its teacher as the critic."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

import growrl
from growrl.agents.reinforcement import Rollout, policy_gradient, reinforced
from growrl.compression.settings import CompressionSettings
from growrl.format.actions import Box, Choice
from tests.cli.test_compress import teacher_file

pytestmark = pytest.mark.slow


def test_the_gradient_is_the_critics_advantage_plus_its_errors_until_the_episode_ends():
    values = np.array([[2.0, 0.0], [4.0, 0.0], [1.0, 1.0], [9.0, 9.0]])
    chances, actions, rewards = np.full((3, 2), 0.5), np.array([0, 1, 0]), np.array([1.0, 3, 0])
    terminal, truncated = np.array([False, True, False]), np.array([False, False, True])
    rollout = Rollout(np.zeros(4), chances, actions, rewards, terminal, truncated)
    # The errors are 1 + 0.99 * 2 - 2, then 3 - 0 with nothing to follow, then unknown.
    errors = np.array([0.98 + 0.99 * 0.95 * 3, 3, 0])
    sampled = (errors - errors.mean()) * [0.5, -0.5, 0.5]
    first_action = np.array([0.5, 1, 0]) + sampled
    expected = np.stack([first_action, -first_action], 1)
    np.testing.assert_allclose(policy_gradient(rollout, values), expected)


class Fork(gym.Env):
    """The safe way pays 1. The other pays 2 to whoever can read a sign, and else costs 2."""

    observation_space, action_space = spaces.Box(-1, 1, (2,)), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.sign = None
        return np.zeros(2, np.float32), {}

    def step(self, action):
        if self.sign is not None:
            return np.zeros(2, np.float32), 2.0 if action == self.sign else -2.0, True, False, {}
        self.sign = self.np_random.integers(2)
        return np.array([1, 2 * self.sign - 1], np.float32), 1.0 - action, action == 0, False, {}


def perfect_values(states):
    return np.where(states[:, :1] == 0, [1, 1.98], 2 * states[:, 1:] * [-1, 1])


def test_a_student_that_cannot_follow_its_teacher_learns_the_way_that_suits_it():
    student = growrl.wrap(nn.Sequential(nn.Linear(2, 2)), torch.zeros(1, 2))
    with torch.no_grad():
        student[0].weight[:] = torch.tensor([[0.1, 0], [-0.1, 0]])
        student[0].bias[:] = torch.tensor([0, 0.02])
    growrl.sparsify(student, 0.5)  # It cannot see the sign.
    net = reinforced(student, perfect_values, Fork(), 20_000, temperature=0.1, seed=0)
    assert student(torch.zeros(2)).argmax() == 1 and net(torch.zeros(2)).argmax() == 0
    assert growrl.size(net) == growrl.size(student)


def test_it_is_the_default_on_boards_alone_and_is_refused_for_other_actions():
    usual, off = (CompressionSettings(keep=0.9, frames=100, reinforce_frames=n) for n in (None, 0))
    frames = [
        settings.for_environment(Choice(2), is_board=is_board).reinforce_frames
        for settings, is_board in ((usual, True), (usual, False), (off, True))
    ]
    assert frames == [400, 0, 0]
    with pytest.raises(growrl.GrowrlError, match="reinforce_frames: it needs the value of each"):
        usual.replace(reinforce_frames=5).for_environment(Box((0,), (1,), (1,)), is_board=False)


def test_compress_counts_its_frames_and_says_what_they_brought(tmp_path, capsys):
    source = teacher_file(tmp_path / "teacher.safetensors", "breakout", "conv:4x16")
    quick = {"frames": 200, "steps": 2, "rounds": 0, "validation_episodes": 3, "test_episodes": 2}
    result = growrl.compress(source, target_parameters=400, out=tmp_path / "a.safetensors", **quick)
    assert result.teaching_frames == 200 + 800 and result.students[0].size.parameters <= 400
    assert "after learning from its return" in capsys.readouterr().out
