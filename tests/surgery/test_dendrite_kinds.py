"""The sparse and the gating dendrite."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import growrl
from growrl import surgery
from growrl.agents.factory import build_network

BOARDS = torch.rand(8, 10, 10, 4, generator=torch.Generator().manual_seed(0)) < 0.2
KINDS = pytest.mark.parametrize("kind", ["sparse", "gating"])


def plain():
    return growrl.wrap(build_network("conv:4x16", (10, 10, 4), 6, 0), BOARDS)


def grown(kind):
    net = plain()
    for seed in (0, 1):
        growrl.add_dendrites(net, ["conv", "hidden"], kind=kind, seed=seed)
    for layer in (net.conv, net.hidden):
        for dendrite in surgery.dendrites_of(layer):
            nn.init.constant_(dendrite.gate, 0.7)
    return net


@KINDS
def test_it_reads_the_root_of_its_units_inputs_and_changes_no_output(kind):
    net = plain()
    before = net(BOARDS)
    change = growrl.add_dendrites(net, ["conv", "hidden"], kind=kind, seed=0)
    assert torch.equal(net(BOARDS), before)
    # Of 36 and 256 inputs; each unit also gets a bias and a gate.
    assert change.parameters_after - change.parameters_before == 4 * (6 + 2) + 16 * (16 + 2)
    masks = net.hidden.dendrites[0].weight_mask
    assert masks.sum(1).tolist() == [16] * 16 and len(masks.unique(dim=0)) == 16


def test_a_gate_on_a_convolution_reads_its_row_and_its_column_and_nothing_else():
    net = nn.Sequential(nn.Conv2d(1, 1, 1), nn.Flatten(), nn.Linear(25, 2))
    image = torch.zeros(1, 1, 5, 5)
    growrl.add_dendrites(growrl.wrap(net, image), ["0"], kind="gating", seed=0)
    nn.init.ones_(net[0].dendrites[0].gate)
    before = net[0](image)
    image[0, 0, 1, 3] = 1
    cross = (torch.arange(5)[:, None] == 1) | (torch.arange(5) == 3)
    assert torch.equal((net[0](image) != before)[0, 0], cross)


def test_a_gate_multiplies_so_it_leaves_a_silent_unit_silent():
    net = grown("gating")
    nn.init.zeros_(net.hidden.weight), nn.init.zeros_(net.hidden.bias)
    assert not net.hidden(torch.ones(1, 256)).any()


@KINDS
@pytest.mark.filterwarnings("ignore:Some operations will leave")
def test_it_exports_and_loads_with_its_size(kind, tmp_path):
    net, path = grown(kind), tmp_path / "policy.safetensors"
    growrl.export(net, path)
    policy, values = growrl.runtime.load_policy(path), net(BOARDS).detach()
    assert surgery.Size(policy.parameters, policy.macs) == growrl.size(net)
    assert path.stat().st_size < 4 * policy.parameters + 4000
    assert_close(torch.from_numpy(policy.q_values(BOARDS.numpy())), values)
    for loaded in (growrl.load(path), growrl.load(path, into=plain())):
        assert_close(loaded(BOARDS), values)
        assert growrl.size(loaded) == growrl.size(net)
        growrl.export(loaded, path)
        again = growrl.runtime.load_policy(path)
        assert (again.parameters, again.macs) == (policy.parameters, policy.macs)


def test_a_gate_that_is_loaded_without_its_class_says_how_to_restructure_it(tmp_path):
    growrl.export(grown("gating"), path := tmp_path / "policy.safetensors")
    with pytest.warns(surgery.LeftAloneWarning, match="hidden: .*without their class.*`into`"):
        growrl.load(path)
    net = growrl.load(path, into=plain())
    growrl.prune(net, 0.5)
    assert net.hidden.out_features == 8


@KINDS
def test_it_follows_a_cut_and_comes_back_with_a_rollback(kind):
    net = grown(kind)
    saved, values, size = surgery.capture(net), net(BOARDS), growrl.size(net)
    growrl.prune(net, 0.5)
    assert net.hidden.dendrites[1].weight_mask.shape == (8, 128)
    back = surgery.copy_of(net, saved)
    assert torch.equal(back(BOARDS), values) and growrl.size(back) == size


class Floats(growrl.Dendrite):
    def connections(self, layer):
        return torch.ones(layer.weight.shape)


def test_connections_that_are_no_mask_are_refused():
    with pytest.raises(growrl.PluginError, match=r"Floats must connect by booleans of \[16, 256\]"):
        growrl.add_dendrites(plain(), "hidden", kind=Floats)
