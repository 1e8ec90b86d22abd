"""What the fused learner refuses, and how it behaves at the edges of floating point."""

import copy
import math
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

from growrl import surgery
from growrl.agents.fused import FusedLearner, skip_reason
from growrl.agents.learner import UpdateRule
from growrl.agents.networks import ConvQNetwork, MlpQNetwork
from growrl.agents.replay import Replay
from growrl.agents.torch_learner import TorchLearner
from growrl.errors import GrowrlError
from tests.fused.helpers import ADAM, CENTRED, Case, assert_alike, build, state_of, train

CONV = partial(ConvQNetwork, (5, 5, 2), 3, 2, 4)


def strided():
    net = CONV()
    net.conv = nn.Conv2d(2, 2, 3, stride=2)
    return net


@pytest.mark.parametrize(
    ("make", "optimizer", "dtype", "device", "reason"),
    [
        (CONV, ADAM, bool, "cuda", "the device is cuda"),
        (partial(nn.Linear, 2, 2), ADAM, bool, "cpu", "not Linear"),
        (CONV, ADAM, np.float32, "cpu", "takes boolean observations"),
        (partial(MlpQNetwork, (2,), 2, (2,)), ADAM, np.int64, "cpu", "not int64"),
        (partial(ConvQNetwork, (5, 5, 11), 3, 2, 4), ADAM, bool, "cpu", "at most 10 planes"),
        (lambda: CONV().double(), ADAM, bool, "cpu", "float32"),
        (strided, ADAM, bool, "cpu", "'conv' is not of the kind"),
        (CONV, torch.optim.SGD, bool, "cpu", "not SGD"),
        (CONV, partial(CENTRED, momentum=0.9), bool, "cpu", "RMSprop with momentum"),
        (CONV, partial(ADAM, amsgrad=True), bool, "cpu", "Adam with amsgrad"),
        (CONV, partial(ADAM, weight_decay=0.1), bool, "cpu", "Adam with weight_decay"),
    ],
)
def test_an_obstacle_is_named(make, optimizer, dtype, device, reason):
    net = make()
    assert reason in skip_reason(net, optimizer(net.parameters()), dtype, device)


def test_sizes_that_disagree_and_an_empty_replay_are_refused():
    net = CONV()

    def learner(target=None, shape=(5, 5, 2)):
        replay = Replay(10, shape, bool, 0)
        return FusedLearner(net, target, ADAM(net.parameters()), replay, UpdateRule())

    with pytest.raises(GrowrlError, match="target network differs"):
        learner(ConvQNetwork((5, 5, 2), 3, 2, 5))
    for shape in (5, 6, 2), (5, 5, 3), (50,):
        with pytest.raises(GrowrlError, match="observations of"):
            learner(shape=shape)
    with pytest.raises(GrowrlError, match="no transition yet"):
        learner().update()


@pytest.mark.parametrize("which", ["net", "target"])
@pytest.mark.parametrize("name", ["conv.bias", "hidden.bias", "head.bias"])
def test_nan_shows_in_the_loss(which, name):
    case = Case(dendrites={"hidden": ["tanh"]}, rule=UpdateRule(64))
    learner = build(FusedLearner, case)
    getattr(learner, which).get_parameter(name).data[-1] = math.nan
    learner.load()
    assert math.isnan(learner.update())


@pytest.mark.parametrize("optimizer", [ADAM, CENTRED])
def test_the_moments_of_dead_units_decay_like_torchs_and_never_turn_denormal(optimizer):
    case = Case("mlp:3x3", (4,), np.float32, optimizer=optimizer, density=0.9)
    ours, theirs = build(FusedLearner, case), build(TorchLearner, case)
    for learner in ours, theirs:
        train(learner, case, 10)
        learner.store()
        learner.net.hidden[0].bias.data[:2] = -1e3
        learner.load()
        train(learner, case, 90)
    assert_alike(state_of(ours), state_of(theirs), 2e-4)
    restarted = FusedLearner(
        *copy.deepcopy((ours.net, ours.target, ours.optimizer, ours.replay)), ours.rule
    )
    for _ in range(30):
        assert train(ours, case, 100) == train(restarted, case, 100)
        state = state_of(restarted)
        restarted.load()
        for name, values in state.items():
            assert ((values == 0) | (values.abs() >= np.finfo(np.float32).tiny)).all(), name
    assert_alike(state_of(ours), state, 0)
    assert np.float32(1e-37) / 100 > 0  # the process's floating-point mode is as it was


def test_load_follows_a_restructuring():
    case = replace(Case(), target=False)
    ours, theirs = build(FusedLearner, case), build(TorchLearner, case)
    for operation in (
        partial(surgery.add_dendrites, seed=0),
        partial(surgery.widen, layer="conv", units=13, seed=0),
        partial(surgery.prune, ratio=0.3),
        partial(surgery.sparsify, sparsity=0.5),
    ):
        losses = []
        for learner in ours, theirs:
            learner.store()
            operation(learner.net)
            learner.optimizer = ADAM(learner.net.parameters())
            learner.load()
            losses.append(train(learner, case, 5))
        np.testing.assert_allclose(*losses, 1e-4)
    assert_alike(state_of(ours), state_of(theirs), 1e-3)
