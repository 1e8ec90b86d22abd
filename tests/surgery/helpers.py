"""What the surgery tests share."""

import copy
import warnings

import torch

from growrl import surgery
from growrl.surgery.analysis.calling import tensors_in
from tests.surgery.zoo import ZOO


def wrapped(name, seed=0):
    return wrap_quietly(ZOO[name].build(seed), ZOO[name].inputs(2))


def wrap_quietly(net, example):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", surgery.LeftAloneWarning)
        return surgery.wrap(net, example)


def outputs(net, inputs):
    """Every output in eval mode, as one vector."""
    training = net.training
    with torch.no_grad():
        values = tensors_in(surgery.call(net.eval(), inputs))
    net.train(training)
    return torch.cat([value.flatten() for value in values])


def loss(net, batch):
    return sum((value - 1).square().mean() for value in tensors_in(surgery.call(net, batch)))


def train(rig, batch, steps=1):
    for _ in range(steps):
        rig.optimizer.zero_grad()
        loss(rig.net, batch).backward()
        rig.optimizer.step()


def rigged(name, optimizer=lambda params: torch.optim.Adam(params, 0.01), **options):
    """A network with a follower and an optimizer that has moments, and a batch."""
    net, batch = wrapped(name), ZOO[name].inputs(16, seed=1)
    rig = surgery.TrainState(net, optimizer, [copy.deepcopy(net)], **options)
    train(rig, batch)
    return rig, batch


def assert_in_step(rig):
    """Followers have the network's structure, and the optimizer exactly its parameters."""
    for follower in rig.followers:
        assert surgery.blueprint(follower) == surgery.blueprint(rig.net)
        assert set(follower.parameters()).isdisjoint(rig.net.parameters())
    trained = [p for group in rig.optimizer.param_groups for p in group["params"]]
    assert sorted(map(id, trained)) == sorted(map(id, rig.net.parameters()))
    assert set(rig.optimizer.state) <= set(trained)


def assert_same(first, second):
    """Two trees of tensors and plain values are equal, bit for bit."""
    if isinstance(first, torch.Tensor):
        assert first.dtype == second.dtype
        assert torch.equal(first, second)
    elif isinstance(first, dict):
        assert first.keys() == second.keys()
        for key in first:
            assert_same(first[key], second[key])
    elif isinstance(first, list | tuple):
        for pair in zip(first, second, strict=True):
            assert_same(*pair)
    else:
        assert first == second


def open_gates(net):
    """Give dendrites an effect, as training would."""
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for name, parameter in net.named_parameters():
            if name.endswith((".gate", ".links")):
                parameter.uniform_(-1, 1, generator=generator)
