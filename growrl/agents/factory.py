"""Building the network that a name stands for."""

import copy
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn

from growrl.agents.layers import ActorCriticHead, DuelingHead, make_noisy
from growrl.agents.names import NetworkName, parse_network
from growrl.agents.networks import AtariQNetwork, ConvQNetwork, MlpQNetwork, PixelQNetwork, stream
from growrl.errors import SettingError
from growrl.memory import require_memory
from growrl.plugins import find, name_of, running

# Weights, gradients, two moments, the target network and the tracker's snapshots, in float32.
_TRAINING_BYTES_PER_PARAMETER = 64
_WIDEST = 1_000_000
SMALLEST_ATARI_SIDE = 36
_NARROWER = "Choose a narrower network."


class Heads(NamedTuple):
    """What a built-in network gets besides, or in place of, its plain linear layers."""

    dueling: bool = False
    noisy: bool = False
    critic: bool = False


_PLAIN = Heads()


def build_network(
    name: Any, shape: tuple[int, ...], actions: int, seed: int, heads: Heads = _PLAIN
) -> nn.Module:
    """A network for observations of `shape`, its weights drawn from `seed` alone."""
    parsed = parse_network(name)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        if parsed.kind == "factory":
            if heads.dueling or heads.noisy:
                cause = f"dueling and noisy change the built-in networks, not {parsed}."
                raise SettingError("network", cause, "Build them into yours, and turn them off.")
            return _trainable(_from_factory(parsed.factory, shape, actions), parsed)
        widths = [*parsed.units, parsed.channels, parsed.bottleneck or 0, *parsed.convolutions]
        if max(widths) > _WIDEST:
            raise SettingError("network", f"{name} has a width over {_WIDEST:,}.", _NARROWER)
        with torch.device("meta"):  # This counts the parameters without allocating them.
            _trainable(_built_in(parsed, shape, actions, heads), parsed)
        return _built_in(parsed, shape, actions, heads)


def _trainable(net: nn.Module, name: NetworkName) -> nn.Module:
    """`net`, if there is memory enough to train it."""
    count = sum(p.numel() for p in net.parameters() if not nn.parameter.is_lazy(p))
    what = f"network: training {name} ({count:,} parameters)"
    require_memory(count * _TRAINING_BYTES_PER_PARAMETER, what, _NARROWER)
    return net


def _built_in(name: NetworkName, shape: tuple[int, ...], actions: int, heads: Heads) -> nn.Module:
    net = _plain(name, shape, actions)
    if heads.dueling or heads.critic:
        head, units = net.get_submodule("head"), name.units[-1]
        value = stream(units, 1) if name.kind == "atari" else nn.Linear(units, 1)
        net.head = ActorCriticHead(head, value) if heads.critic else DuelingHead(value, head)
    if heads.noisy:
        make_noisy(net)
    return net


def _plain(name: NetworkName, shape: tuple[int, ...], actions: int) -> nn.Module:
    if name.convolutions:
        if len(shape) != 3 or min(shape[1:]) < SMALLEST_ATARI_SIDE:
            cause = f"{name} needs stacked screens, such as (4, 80, 80), and these are {shape}."
            raise SettingError("network", cause, "Use an Atari game, or a conv or mlp network.")
        kind = AtariQNetwork if name.kind == "atari" else PixelQNetwork
        return kind(shape, actions, name.convolutions, name.units[0])
    if name.kind == "mlp":
        return MlpQNetwork(shape, actions, name.units)
    if len(shape) != 3 or min(shape[:2]) < 3:
        cause = f"{name} needs observations of (height, width, planes), and these are {shape}."
        raise SettingError("network", cause, "Use a network such as mlp:100.")
    return ConvQNetwork(shape, actions, name.channels, name.units[0], name.bottleneck, name.norm)


def _from_factory(given: Any, shape: tuple[int, ...], actions: int) -> nn.Module:
    factory, net = find("network", given), None
    with running("network", given):
        if isinstance(factory, nn.Module):
            net = _copy_with_hooks(factory)
        elif _accepts(factory, shape, actions):
            net = factory(shape, actions)
        elif _accepts(factory):
            net = factory()
    if not isinstance(net, nn.Module):
        wanted = "take (observation_shape, actions), or nothing, and return a torch.nn.Module"
        raise SettingError("network", f"{name_of(given)} must {wanted}.")
    return net


def _copy_with_hooks(net: nn.Module) -> nn.Module:
    """A deep copy keeps the hooks of modules, but would lose those of parameters."""
    copied = copy.deepcopy(net)
    for old, new in zip(net.parameters(), copied.parameters(), strict=True):
        for hook in (old._backward_hooks or {}).values():
            new.register_hook(hook)
        for hook in (old._post_accumulate_grad_hooks or {}).values():
            new.register_post_accumulate_grad_hook(hook)
    return copied


def _accepts(function: Callable[..., object], *arguments: object) -> bool:
    try:
        inspect.signature(function).bind(*arguments)
    except TypeError:
        return False
    return True
