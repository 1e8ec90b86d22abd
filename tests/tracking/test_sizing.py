"""The steps that find a network's size: `grow` chooses how to grow, and `trim` gives units back."""

import pytest
import torch
from torch import nn

import growrl
from growrl import surgery
from tests.surgery.helpers import outputs, wrapped
from tests.surgery.zoo import ZOO
from tests.tracking.training import FORCED, Run, inputs


def fitted(first, second, wanted):
    """A two-layer network that has learned `wanted` as well as it can; batches; and its loss."""
    layers = nn.Linear(6, first), nn.Linear(first, second), nn.Linear(second, 6)
    net = nn.Sequential(layers[0], nn.Tanh(), layers[1], nn.Tanh(), layers[2])
    batches = list(torch.randn(16, 256, 6))

    def loss(net, x):
        return (net(x) - wanted(x)).square().mean()

    optimizer = torch.optim.Adam(net.parameters(), 0.02)
    for step in range(320):
        optimizer.param_groups[0]["lr"] = 0.02 * (1 - step / 320)
        optimizer.zero_grad()
        loss(net, batches[step % 16]).backward()
        optimizer.step()
    return growrl.wrap(net, batches[0]), batches, loss


@pytest.mark.parametrize("widths, narrow", [((2, 24), "0"), ((24, 2), "2")])
def test_the_layer_that_is_too_narrow_is_the_one_worth_doubling(widths, narrow):
    net, batches, loss = fitted(*widths, wanted=lambda x: x)
    before = outputs(net, batches[0])
    doublings = [p for p in surgery.prospects(net, None, batches, loss, 0) if "doubling" in p.name]
    assert doublings[0].name == f"doubling {narrow}" and doublings[0].rate > 3 * doublings[1].rate
    assert torch.equal(outputs(net, batches[0]), before)
    size = growrl.size(net).parameters
    assert doublings[0].apply(net).parameters_after == size + doublings[0].parameters


def test_a_dendrite_is_expected_to_gain_only_where_the_network_lacks_a_bend():
    def gain(wanted):
        net, batches = growrl.wrap(nn.Sequential(nn.Linear(1, 1)), torch.zeros(1, 1)), [*x]
        nn.init.zeros_(net[0].weight), nn.init.zeros_(net[0].bias)

        def loss(net, x):
            return (net(x) - wanted(x)).square().mean()

        (only,) = surgery.prospects(net, None, batches, loss, 1, activation="relu")
        return only.gain

    x = 4 * torch.randn(16, 256, 1)
    assert gain(lambda x: x.abs() - 3.2) > 0  # No straight line does better than zero.
    assert gain(lambda x: x) < 0  # Plain training would do better.


def test_grow_takes_a_large_step_that_keeps_the_outputs_and_logs_its_reasons():
    run = Run({**FORCED, "plan": ["grow"], "growth_patience": 0})
    run.train(50)
    size, before = run.size, outputs(run.net, inputs(0))
    (decision,) = run.tracker.add_validation_score(1, force=True).decisions
    run.check()
    assert run.size >= 1.5 * size
    torch.testing.assert_close(outputs(run.net, inputs(0)), before)
    assert "should save: " in decision.reason and "a layer after fc" in decision.reason


def test_grow_keeps_to_the_named_layers_and_to_the_limit():
    limit = Run({"plan": []}).size + 60
    run = Run({**FORCED, "plan": ["grow"], "layers": ["fc"], "max_parameters": limit})
    run.train(50)
    (decision, _) = run.tracker.add_validation_score(1, force=True).decisions
    assert limit - 60 < run.size <= limit and "conv" not in decision.reason


def test_trim_removes_the_dormant_units_and_no_others():
    run = Run({**FORCED, "plan": ["trim"], "dormant_threshold": 0})
    with torch.no_grad():
        run.net.fc.bias.fill_(1)[[2, 5, 7]] = -100
    before = outputs(run.net, inputs(0))
    (decision,) = run.tracker.add_validation_score(1, force=True).decisions
    run.check()
    assert decision.details["removed"] == {"fc": [2, 5, 7]}
    torch.testing.assert_close(outputs(run.net, inputs(0)), before)


def test_dormant_units_leave_a_norms_groups_equal_and_never_a_layer_empty():
    net, batch = wrapped("group_norm"), ZOO["group_norm"].inputs(16)
    with torch.no_grad():
        net[1].bias[[0, 1, 2, 5]] = -100
        net[4].bias.fill_(-100)
    dormant = surgery.dormant_units(net, batch)
    assert dormant == {"0": [0, 5], "4": list(range(len(net[4].weight) - 1))}
    surgery.prune(net, remove=dormant)
