import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from growrl import GrowrlError, surgery
from growrl.errors import NothingToDoError
from growrl.surgery.operations import checked
from tests.surgery.helpers import assert_same, loss, open_gates, outputs, wrapped
from tests.surgery.zoo import ZOO


def four_units():
    """On ONES the units are 1, 2, 0.5 and 0 (dead), and are read with 3, 0.1, 4 and 9."""
    net = nn.Sequential(nn.Linear(1, 4, bias=False), nn.ReLU(), nn.Linear(4, 1, bias=False))
    net[0].weight.data = torch.tensor([[1.0], [2.0], [0.5], [-9.0]])
    net[2].weight.data = torch.tensor([[3.0, 0.1, 4.0, 9.0]])
    return surgery.wrap(net, ONES)


ONES = torch.ones(2, 1)


@pytest.mark.parametrize(
    ("options", "removed"),
    [
        ({}, [1, 2]),
        ({"batches": ONES}, [1, 3]),
        ({"batches": [ONES], "criterion": "activation"}, [2, 3]),
        ({"batches": lambda: ONES, "criterion": "taylor", "loss": loss}, [1, 3]),
    ],
)
def test_criteria_by_hand(options, removed):
    assert surgery.prune(four_units(), **options).details["removed"] == {"0": removed}


def test_taylor_sees_what_the_loss_ignores():
    net, batch = wrapped("two_heads"), ZOO["two_heads"].inputs(32)
    net.policy[2].weight.data[0, :4] = 0
    net.policy[2].weight.data[1, :4] = 100
    net.policy[0].bias.data.fill_(2)

    def first_action(net, x):
        return net(x)[0][:, 0].square().mean()

    change = surgery.prune(
        net, layers="policy.0", criterion="taylor", batches=batch, loss=first_action
    )
    assert change.details["removed"] == {"policy.0": [0, 1, 2, 3]}


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_works_without_gradients_and_leaves_modes_and_other_parameters(context):
    net = wrapped("batch_norm")
    net[1].eval()
    modes, untouched = [m.training for m in net.modules()], net[6].bias
    with context():
        surgery.prune(net)
        surgery.add_dendrites(net)
    assert [m.training for m in net.modules() if "Dendrite" not in type(m).__name__] == modes
    assert net[6].bias is untouched
    loss(net, ZOO["batch_norm"].inputs(4)).backward()
    assert all(p.grad is not None for p in net.parameters())


def test_the_head_is_protected():
    with pytest.raises(GrowrlError, match=r"outputs of the network\. Choose from: conv, fc"):
        surgery.prune(wrapped("functional"), layers="out")


def test_norms_keep_the_surviving_slices():
    net = wrapped("layer_norm")
    weight = nn.init.normal_(net[1].weight).detach().clone()
    removed = surgery.prune(net, layers="0").details["removed"]["0"]
    assert net[1].normalized_shape == (4, 4, 4)
    assert torch.equal(net[1].weight, weight[[i for i in range(8) if i not in removed]])
    removed = surgery.prune(wrapped("group_norm"), layers="0").details["removed"]["0"]
    assert [unit // 4 for unit in removed] == [0, 0, 1, 1]


def test_a_wrong_cut_is_caught_and_undone(monkeypatch):
    net, remove_units = wrapped("channels_last"), checked.remove_units
    before = surgery.capture(net)

    def off_by_one(edit, removed):
        wrong = any(len(units) > 1 for units in removed.values())
        remove_units(edit, {g: (units + wrong) % g.width for g, units in removed.items()})

    monkeypatch.setattr(checked, "remove_units", off_by_one)
    with pytest.raises(GrowrlError, match="does not equal masking"):
        surgery.prune(net)
    assert_same(surgery.capture(net), before)


@pytest.mark.parametrize("target", [1500, 700, 200, 42])
def test_target_is_met_with_no_unit_to_spare(target):
    net = wrapped("functional")
    surgery.prune(net, target_parameters=target)
    size, channels, units = surgery.size(net).parameters, net.conv.out_channels, net.fc.out_features
    assert size <= target
    assert units == 12 or size + 16 * channels + 4 > target
    assert channels == 8 or size + 19 + 16 * units > target


def test_target_out_of_reach_or_met_already():
    net = wrapped("functional")
    with pytest.raises(GrowrlError, match="cannot go below 42"):
        surgery.prune(net, target_parameters=41)
    with pytest.raises(NothingToDoError):
        surgery.prune(net, target_parameters=10_000)
    assert net.fc.out_features == 12


def test_a_ratio_stops_at_the_target():
    net = wrapped("functional")
    assert surgery.prune(net, 0.25, target_parameters=100).parameters_after == 114 + 873 + 30
    assert 800 < surgery.prune(net, 0.9, target_parameters=950).parameters_after <= 950


def test_a_target_takes_dead_units_before_live_ones():
    net, batch = wrapped("built_in_mlp"), ZOO["built_in_mlp"].inputs(64)
    net.hidden[0].bias.data[:6] = -100
    net.hidden[1].bias.data.fill_(5)
    before = outputs(net, batch)
    surgery.prune(net, target_parameters=surgery.size(net).parameters - 5 * 14, batches=batch)
    assert_close(outputs(net, batch), before)


def test_dendrites_go_when_units_cannot_reach_the_target():
    net = wrapped("functional")
    surgery.add_dendrites(net)
    assert surgery.prune(net, target_parameters=19 + 17 + 6).parameters_after == 42


@pytest.mark.parametrize("criterion", ["magnitude", "activation", "taylor"])
def test_pruning_a_whole_dendrite_equals_closing_it(criterion):
    net, batch = wrapped("functional"), ZOO["functional"].inputs(8)
    for _ in range(3):
        surgery.add_dendrites(net, "conv")
    open_gates(net)
    first, second, third = surgery.dendrites_of(net.conv)
    first.gate.data.zero_(), second.links.data.zero_(), third.links.data[0].zero_()
    follower, before = copy.deepcopy(net), outputs(net, batch)
    surgery.TrainState(net, followers=[follower])
    surgery.prune(net, 0.3, what="dendrites", criterion=criterion, batches=batch, loss=loss)
    assert surgery.dendrites_of(net.conv) == [second, third]
    assert_close([outputs(net, batch), outputs(follower, batch)], [before, before])
    surgery.prune(net, 1, what="dendrites")
    assert surgery.blueprint(follower) == surgery.blueprint(ZOO["functional"].build())
    assert "forward" not in vars(net.conv)
