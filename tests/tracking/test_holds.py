"""The phase and the holds agree, whatever the user does during a growth phase."""

import pickle

import pytest
import torch

import growrl
from tests.tracking.training import FORCED, Run, inputs

pytestmark = pytest.mark.parametrize("step", ["dendrites", "widen"])


def growing(step):
    run = Run(FORCED | {"plan": [step], "layers": "fc"})
    run.force(1)
    return run


def old_weights_train(run):
    before = run.net.conv.weight.clone()
    run.train()
    return not torch.equal(run.net.conv.weight, before)


def test_distilling_by_hand_ends_the_growth_phase_and_says_so(step):
    run = growing(step)
    growrl.distill(run.net, run.target, inputs(0), steps=2)
    assert (run.tracker.phase, old_weights_train(run)) == ("normal", True)
    by_hand, switch = run.validate(2).decisions
    assert (by_hand.kind, switch.kind, switch.phase) == ("restructure", "switch", "normal")
    assert "distill by hand" in switch.reason
    assert run.force(2) == ["keep", "complete"]


def test_recycling_by_hand_leaves_the_growth_phase_on(step):
    run = growing(step)
    assert growrl.recycle(run.net, inputs(0), threshold=0.9, layers="fc").layers
    assert (run.tracker.phase, old_weights_train(run)) == ("growth", False)


def test_switching_gradients_off_and_on_does_not_lift_the_hold(step):
    run = growing(step)
    run.net.requires_grad_(False).requires_grad_(True)
    assert not old_weights_train(run)
    run.force(1)
    assert old_weights_train(run)


def test_a_pickled_network_holds_nothing(step):
    run = growing(step)
    twin = pickle.loads(pickle.dumps(run.net))
    assert all(parameter.requires_grad for parameter in twin.parameters())
    assert not old_weights_train(run)
