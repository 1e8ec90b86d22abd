import numpy as np
import pytest
import torch
from scipy import stats
from torch import nn

from growrl.agents.learner import UpdateRule
from growrl.agents.prioritized import PrioritizedReplay
from growrl.agents.torch_learner import TorchLearner
from growrl.kernels.sum_tree import find_leaves, set_leaves


def filled(steps, capacity=20, importance=1.0):
    replay = PrioritizedReplay(
        capacity, (1,), np.float32, 0, exponent=0.5, importance=lambda _: importance
    )
    replay.begin(np.zeros(1))
    for _ in range(steps):
        replay.add(0, 0.0, np.ones(1), False)
    return replay


def test_frequencies_match_the_priorities():
    replay, errors = filled(20), np.arange(1.0, 21) ** 2
    replay.set_errors(np.arange(20), -errors)
    slots = np.concatenate([replay.draw(1)[0] for _ in range(5000)])
    expected = np.sqrt(errors) / np.sqrt(errors).sum() * len(slots)
    assert stats.chisquare(np.bincount(slots), expected).pvalue > 0.01


def test_weights_undo_the_priorities_by_hand():
    replay = filled(2, importance=0.5)
    replay.set_errors(np.arange(2), np.array([1.0, 256.0]))
    slots, *_, weights = replay.draw(17)
    assert slots.tolist() == [0] + [1] * 16
    assert weights.tolist() == pytest.approx([1] + [0.25] * 16)


def test_a_new_transition_gets_the_largest_priority_and_an_overwritten_one_none():
    replay = filled(2, capacity=2)
    replay.set_errors(np.arange(2), np.array([9.0, 1.0]))
    replay.add(0, 0.0, np.ones(1), False)
    assert np.bincount(replay.draw(400)[0]).tolist() == [0, 100, 300]


def test_rounding_never_reaches_an_empty_leaf():
    tree = np.zeros(16)
    set_leaves(tree, np.array([1, 4]), np.array([0.1, 0.2]))
    assert find_leaves(tree, np.array([0, 0.1, tree[1], 1.0])).tolist() == [1, 4, 4, 4]


def test_the_learner_weighs_losses_and_reports_errors():
    replay, net = filled(2), nn.Linear(1, 1, bias=False)
    net.weight.data.fill_(4.0)  # errors of 0 and 4, from the observations 0 and 1
    replay.set_errors(np.arange(2), np.array([1.0, 9.0]))
    rule = UpdateRule(batch_size=4, gamma=0.0, loss="mse")
    learner = TorchLearner(net, None, torch.optim.SGD(net.parameters()), replay, rule)
    assert learner.update() == pytest.approx((0 + 3 * 16 / 3) / 4)
    assert replay.state_dict()["priorities"][0].tolist() == pytest.approx([1e-3, 2, 0])
