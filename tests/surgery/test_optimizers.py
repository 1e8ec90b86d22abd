"""Optimizers as people write them, and parameters that change behind the optimizer's back."""

import copy
from functools import partial

import pytest
import torch
import torch_pruning as tp
from torch import nn, optim
from torch.testing import assert_close

import growrl
from growrl import surgery
from growrl.storage import load_tree, save_tree
from tests.surgery.helpers import assert_in_step, assert_same, outputs, rigged, train, wrapped
from tests.surgery.optimizers import Lookahead, Pair
from tests.surgery.zoo import ZOO

WRAPPERS = {
    "pair": Pair,
    "lookahead": lambda params: Lookahead(optim.Adam(params, 0.01)),
    "nested": lambda params: Lookahead(Pair(params)),
}


def inner_state(optimizer, parameter):
    return getattr(optimizer, "base", optimizer).state[parameter]


@pytest.mark.parametrize("kind", WRAPPERS)
def test_a_wrapped_optimizer_keeps_its_moments_and_holds(kind):
    rig, batch = rigged("functional", WRAPPERS[kind])
    net, optimizer = rig.net, rig.optimizer
    weight, bias = (copy.deepcopy(inner_state(optimizer, p)) for p in net.fc.parameters())
    growrl.prune(net, remove={"fc": [0, 1]})
    assert torch.equal(inner_state(optimizer, net.fc.weight)["exp_avg"], weight["exp_avg"][2:])
    key = "exp_avg" if kind == "lookahead" else "momentum_buffer"
    assert torch.equal(inner_state(optimizer, net.fc.bias)[key], bias[key][2:])
    rig.hold(growrl.widen(net, "fc", 4, seed=0))
    before = net.out.weight.detach().clone()
    train(rig, batch, steps=4)
    assert torch.equal(net.out.weight[:, :10], before[:, :10])
    assert net.out.weight[:, 10:].any()


@pytest.mark.parametrize("kind", WRAPPERS)
def test_a_wrapped_optimizer_goes_on_from_a_file_as_if_nothing_had_happened(kind, tmp_path):
    (rig, batch), (untouched, _) = (rigged("functional", WRAPPERS[kind]) for _ in range(2))
    save_tree(tmp_path / "state", rig.snapshot(), kind="test", version=1)
    growrl.prune(rig.net)
    train(rig, batch)
    rig.restore(load_tree(tmp_path / "state", kind="test", version=1))
    for each in (rig, untouched):
        train(each, batch, steps=4)
    assert_same(surgery.capture(rig.net), surgery.capture(untouched.net))


@pytest.mark.parametrize("kind", WRAPPERS)
def test_a_twin_with_a_wrapped_optimizer_learns_as_the_original_would_have(kind):
    untouched, batch = rigged("functional", WRAPPERS[kind])
    schedule = growrl.Schedule(plan=["widen"], trigger="never", verdict="twin")
    tracker = growrl.Tracker(wrapped("functional"), schedule, optimizer=WRAPPERS[kind])
    train(tracker._state(), batch)
    tracker.add_validation_score([1.0, 2.0], force=True)
    for each in (tracker.twin, untouched):
        train(each, batch, steps=4)
    assert_same(surgery.capture(tracker.twin.net), surgery.capture(untouched.net))


def test_slow_weights_start_at_the_new_weights():
    rig, _ = rigged("functional", WRAPPERS["lookahead"])
    growrl.widen(rig.net, "fc", 4)
    weight = rig.net.fc.weight
    assert torch.equal(rig.optimizer.state[weight]["slow"][12:], weight[12:])


def test_state_that_belongs_to_no_parameter_is_kept():
    class Counting(optim.SGD):
        def step(self):
            self.state["k"] = self.state.get("k", 0) + 1

    rig, _ = rigged("functional", Counting)
    growrl.prune(rig.net)
    snapshot = rig.snapshot()
    rig.optimizer.step()
    assert rig.optimizer.state["k"] == 2
    rig.restore(snapshot)
    assert rig.optimizer.state["k"] == 1


@pytest.mark.parametrize("kind", [optim.AdamW, partial(optim.SGD, momentum=0.9), optim.Adagrad])
def test_a_fused_optimizer_steps_a_channels_last_network_as_a_plain_one_does(kind):
    def run(fused):
        net = wrapped("residual").to(memory_format=torch.channels_last)
        rig = surgery.TrainState(net, partial(kind, lr=0.01, fused=fused))
        batch = ZOO["residual"].inputs(16)
        train(rig, batch)
        snapshot = rig.snapshot()
        for change in (
            lambda: growrl.add_dendrites(net, seed=0),
            lambda: growrl.sparsify(net, 0.3),
            lambda: growrl.widen(net, seed=0),
            lambda: growrl.recycle(net, batch, threshold=0.9, seed=0),
            lambda: growrl.prune(net, 0.99),
            lambda: rig.restore(snapshot),
        ):
            change()
            for parameter in (p for p in net.parameters() if p.ndim == 4):
                assert parameter.is_contiguous(memory_format=torch.channels_last)
                moments = [t for t in rig.optimizer.state.get(parameter, {}).values() if t.ndim]
                assert all(moment.stride() == parameter.stride() for moment in moments)
            train(rig, batch)
        return outputs(net, batch)

    assert_close(run(fused=True), run(fused=False), rtol=0, atol=1e-4)


def cut_by_torch_pruning(net):
    graph = tp.DependencyGraph().build_dependency(net, example_inputs=torch.ones(1, 2, 6, 6))
    graph.get_pruning_group(net.fc, tp.prune_linear_out_channels, [0, 1]).prune()


def cut_through_data(net):
    net.fc.weight.data, net.fc.bias.data = net.fc.weight.data[2:], net.fc.bias.data[2:]
    net.out.weight.data = net.out.weight.data[:, 2:].clone()
    net.zero_grad()


OUTSIDE = {
    "torch_pruning": cut_by_torch_pruning,
    "data": cut_through_data,
    "new_head": lambda net: setattr(net, "out", nn.Linear(12, 3)),
    "assign": lambda net: net.out.load_state_dict(nn.Linear(12, 3).state_dict(), assign=True),
}


@pytest.mark.parametrize("change", OUTSIDE)
def test_the_tracker_follows_a_change_from_outside_at_the_next_validation(change):
    net, batch = wrapped("functional"), ZOO["functional"].inputs(8)
    target, schedule = copy.deepcopy(net), growrl.Schedule(plan=["prune"], trigger="never")
    tracker = growrl.Tracker(net, schedule, optimizer=optim.Adam, followers=[target])
    rig = tracker._state()
    train(rig, batch)
    moments, own = copy.deepcopy(rig.optimizer.state[net.conv.weight]), target.conv.weight.clone()
    OUTSIDE[change](net)
    with pytest.warns(UserWarning, match="replaced outside growrl"):
        tracker.add_validation_score(1.0)
    assert_in_step(rig)
    assert_same(rig.optimizer.state[net.conv.weight], moments)
    assert torch.equal(target.conv.weight, own)
    before = net.out.weight.detach().clone()
    train(rig, batch)
    assert not torch.equal(net.out.weight, before)
    assert tracker.add_validation_score(1.0, force=True).restructured


def test_a_new_part_trains_even_if_the_followers_cannot_take_it():
    rig, _ = rigged("functional")
    rig.net.extra = nn.Embedding(3, 2)
    with pytest.warns(UserWarning, match="'extra.weight' was replaced"):
        rig.snapshot()
    assert any(p is rig.net.extra.weight for p in rig.optimizer.param_groups[0]["params"])
    with pytest.raises(growrl.GrowrlError, match=r"follower differs .* 'extra\.weight'"):
        growrl.prune(rig.net)


def test_marks_and_gradient_hooks_go_with_a_resized_parameter():
    rig, batch = rigged("functional")
    rig.net.fc.weight.no_weight_decay = True
    handle = rig.net.fc.weight.register_hook(torch.ones_like)
    snapshot = rig.snapshot()
    for change in (lambda: growrl.prune(rig.net), lambda: rig.restore(snapshot)):
        change()
        train(rig, batch)
        assert rig.net.fc.weight.no_weight_decay
        assert (rig.net.fc.weight.grad == 1).all()
    handle.remove()
    train(rig, batch)
    assert not (rig.net.fc.weight.grad == 1).all()
