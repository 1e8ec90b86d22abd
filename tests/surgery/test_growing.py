import copy
import pickle

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from growrl import GrowrlError, surgery
from growrl.agents.networks import ConvQNetwork
from growrl.errors import NothingToDoError
from tests.surgery.helpers import (
    assert_in_step,
    loss,
    open_gates,
    outputs,
    rigged,
    train,
    wrap_quietly,
    wrapped,
)
from tests.surgery.zoo import ZOO


def test_sizes_of_the_reference_network():
    net = surgery.wrap(ConvQNetwork((10, 10, 4), 6, 16, 128), torch.zeros(3, 10, 10, 4))
    macs = 64 * 16 * 36 + 1024 * 128 + 128 * 6
    assert surgery.size(net) == surgery.Size(132_566, macs)
    surgery.add_dendrites(net, ["conv"])
    assert surgery.size(net) == surgery.Size(132_566 + 592 + 16, macs + 64 * 16 * 37)
    surgery.add_dendrites(net, "conv")
    assert surgery.size(net).parameters == 132_566 + 2 * (592 + 16) + 16


def test_dendrites_follow_the_formula():
    net = surgery.wrap(nn.Sequential(nn.Linear(1, 1)), torch.zeros(1, 1))
    for _ in range(2):
        surgery.add_dendrites(net, activation="relu")
    values = {"weight": 2, "bias": 1, "dendrites.0.weight": 1, "dendrites.0.bias": -1}
    values |= {"dendrites.0.gate": 10, "dendrites.1.weight": -1, "dendrites.1.bias": 0}
    values |= {"dendrites.1.links": 4, "dendrites.1.gate": 100}
    net[0].load_state_dict(
        {k: torch.full_like(v, values[k]) for k, v in net[0].state_dict().items()}
    )
    # d0 = relu(3 - 1) = 2, d1 = relu(-3 + 4 * 2) = 5
    assert net(torch.tensor([[3.0]])).item() == 7 + 10 * 2 + 100 * 5


@pytest.mark.parametrize("name", ["functional", "grouped", "conv1d", "no_bias"])
def test_a_further_dendrite_leaves_the_earlier_ones_working(name):
    net, batch = wrapped(name), ZOO[name].inputs(5)
    bare = outputs(net, batch)
    surgery.add_dendrites(net)
    assert torch.equal(outputs(net, batch), bare)
    for activation in ("sigmoid", "softsign"):
        open_gates(net)
        before = outputs(net, batch)
        surgery.add_dendrites(net, activation=activation)
        assert_close(outputs(net, batch), before)
    assert not torch.allclose(before, bare)


def test_copies_and_casts_use_their_own_dendrites_and_masks():
    net, batch = wrapped("functional"), ZOO["functional"].inputs(5)
    surgery.add_dendrites(net)
    surgery.sparsify(net, 0.5)
    open_gates(net)
    before = outputs(net, batch)
    twins = [copy.deepcopy(net), pickle.loads(pickle.dumps(net)), surgery.copy_of(net)]
    nn.init.zeros_(net.fc.dendrites[0].gate)
    assert all(torch.equal(outputs(twin, batch), before) for twin in twins)
    twin = twins[0].to(torch.float64)
    surgery.widen(twin)
    assert {p.dtype for p in twin.parameters()} == {torch.float64}
    assert_close(outputs(twin, batch.double()).float(), before)
    assert twin.to("meta")(batch.double().to("meta")).shape == (5, 3)


def test_limits():
    net = wrapped("functional")
    start = surgery.size(net).parameters
    assert surgery.add_dendrites(net, max_parameters=start + 300).layers == ("out", "conv")
    assert surgery.add_dendrites(net, max_dendrites=1).layers == ("fc",)
    with pytest.raises(NothingToDoError, match="max_dendrites"):
        surgery.add_dendrites(net, max_dendrites=1)
    for grow in (surgery.add_dendrites, surgery.widen):
        with pytest.raises(NothingToDoError, match="max_parameters"):
            grow(net, max_parameters=surgery.size(net).parameters + 1)


def test_widening_adds_as_many_units_as_fit():
    net = wrapped("functional")
    limit = surgery.size(net).parameters + 3 * (128 + 1 + 3) + 131
    assert surgery.widen(net, "fc", 8, max_parameters=limit).details["units"] == {"fc": 3}
    assert (net.fc.out_features, net.out.in_features) == (15, 15)


def test_widening_keeps_groups_equal_and_ties_residuals():
    net = wrapped("grouped")
    surgery.widen(net, "0", 3)
    assert (net[0].out_channels, net[2].weight.shape[1]) == (12, 6)
    assert surgery.widen(wrapped("residual"), "second", 2).layers == ("stem", "second")


@pytest.mark.parametrize("name", ["functional", "channels_last"])
def test_a_single_channel_can_be_widened(name):
    net, batch = wrapped(name), ZOO[name].inputs(5)
    surgery.prune(net, 0.99, layers="conv")
    assert net.conv.out_channels == 1
    before = outputs(net, batch)
    surgery.widen(net, "conv", 2)
    assert_close(outputs(net, batch), before)


def test_new_units_learn():
    net, batch = wrapped("built_in_conv"), ZOO["built_in_conv"].inputs(16)
    surgery.widen(net, "conv", 4, seed=0)
    loss(net, batch).backward()
    assert net.bottleneck.weight.grad[:, 8:].abs().sum((0, 2, 3)).all()


@pytest.mark.parametrize("name", ["layer_norm", "group_norm"])
def test_a_layer_under_a_norm_is_doubled_with_its_follower_and_its_copies_learn_apart(name):
    rig, batch = rigged(name)
    nets = rig.net, *rig.followers
    before = [outputs(net, batch) for net in nets]
    assert surgery.widen(rig.net, "0").details["units"] == {"0": 8}
    assert_in_step(rig)
    assert_close([outputs(net, batch) for net in nets], before)
    assert len(rig.net[0].weight.flatten(1).unique(dim=0)) == 8
    train(rig, batch, steps=3)
    assert len(rig.net[0].weight.flatten(1).unique(dim=0)) == 16


def test_a_layer_with_dendrites_and_depth_is_doubled_under_its_norm():
    batch = torch.randn(5, 30)
    net = nn.Sequential(nn.Linear(30, 7), nn.LayerNorm(7), nn.ReLU(), nn.Linear(7, 3))
    surgery.wrap(net, batch)
    surgery.add_dendrites(net, kind="sparse")
    surgery.deepen(net)
    for parameter in net.parameters():
        parameter.data.add_(0.1 * torch.randn_like(parameter) * (parameter == 0))
    before = outputs(net, batch)
    surgery.widen(net, "0")
    assert net[1].normalized_shape == (14,)
    assert_close(outputs(net, batch), before)


@pytest.mark.parametrize("name", ["layer_norm", "group_norm"])
def test_other_widening_stops_at_a_norm_across_units(name):
    net = wrapped(name)
    with pytest.raises(GrowrlError, match="normalises across its units"):
        surgery.widen(net, "0", 2)
    with pytest.warns(surgery.LeftAloneWarning, match="0: '1' normalises"):
        assert surgery.widen(net).layers == ("4",)


class TwoTasks(nn.Module):
    def __init__(self):
        super().__init__()
        self.solved, self.needy = (
            nn.Sequential(nn.Linear(2, 4), nn.ReLU(), nn.Linear(4, 1)) for _ in range(2)
        )

    def forward(self, x):
        return torch.cat([self.solved(x), self.needy(x)], 1)


@pytest.mark.parametrize("grow", [surgery.add_dendrites, surgery.widen])
def test_growth_goes_where_the_loss_is(grow):
    torch.manual_seed(0)
    x = torch.randn(64, 2)
    net = wrap_quietly(TwoTasks(), x)
    target = net(x).detach() + torch.stack([torch.zeros(64), x[:, 0].tanh()], 1)
    change = grow(net, batches=lambda: x, loss=lambda net, x: (net(x) - target).square().mean())
    assert all(name.startswith("needy") for name in change.layers)
    rates = change.details["gain_per_parameter"]
    assert rates["needy.0"] > rates["solved.0"] == 0


def test_more_candidates_give_a_steeper_start():
    batch, slopes = ZOO["functional"].inputs(32), []
    for candidates in (1, 16):
        net = wrapped("functional")
        surgery.add_dendrites(net, "conv", batches=batch, loss=loss, candidates=candidates, seed=0)
        loss(net, batch).backward()
        slopes.append(net.conv.dendrites[0].gate.grad.norm())
    assert slopes[1] > slopes[0]
