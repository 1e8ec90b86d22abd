"""Building the network that a name stands for."""

import importlib
import inspect
import os
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import nn

from growrl.agents.layers import ActorCriticHead, DuelingHead, make_noisy
from growrl.agents.names import NetworkName, parse_network
from growrl.agents.networks import AtariQNetwork, ConvQNetwork, MlpQNetwork, stream
from growrl.errors import GrowrlError, unknown

# Weights, gradients, two moments, the target network and the tracker's snapshots, in float32.
_TRAINING_BYTES_PER_PARAMETER = 64
_WIDEST = 1_000_000
_SMALLEST_ATARI_SIDE = 36


class Heads(NamedTuple):
    """What a built-in network gets besides, or in place of, its plain linear layers."""

    dueling: bool = False
    noisy: bool = False
    critic: bool = False


_PLAIN = Heads()


def build_network(
    name: str, shape: tuple[int, ...], actions: int, seed: int, heads: Heads = _PLAIN
) -> nn.Module:
    """A network for observations of `shape`, its weights drawn from `seed` alone."""
    parsed = parse_network(name)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        if parsed.kind == "factory":
            if heads.dueling or heads.noisy:
                raise GrowrlError(
                    f"network: dueling and noisy change the built-in networks, not {name}. "
                    "Turn them off, and build them into your network."
                )
            return _from_factory(parsed.factory, shape, actions)
        widths = [*parsed.units, parsed.channels, parsed.bottleneck or 0, *parsed.convolutions]
        if max(widths) > _WIDEST:
            raise GrowrlError(
                f"network: {name} has a width over {_WIDEST:,}. Choose a narrower network."
            )
        with torch.device("meta"):
            count = sum(p.numel() for p in _built_in(parsed, shape, actions, heads).parameters())
        require_memory(
            count * _TRAINING_BYTES_PER_PARAMETER,
            f"network: training {name} ({count:,} parameters)",
            "Choose a narrower network.",
        )
        return _built_in(parsed, shape, actions, heads)


def require_memory(needed: int, what: str, fix: str) -> None:
    """Refuse, before allocating, `needed` bytes that this machine's memory cannot hold."""
    if not hasattr(os, "sysconf"):
        return
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    if needed > memory:
        raise GrowrlError(
            f"{what} needs {needed / 1e9:,.1f} GB, and this machine has {memory / 1e9:.1f}. {fix}"
        )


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
    if name.kind == "atari":
        if len(shape) != 3 or min(shape[1:]) < _SMALLEST_ATARI_SIDE:
            raise GrowrlError(
                f"network: {name} needs stacked screens, such as (4, 80, 80), and these are "
                f"{shape}. Use an Atari game, or a conv or mlp network."
            )
        return AtariQNetwork(shape, actions, name.convolutions, name.units[0])
    if name.kind == "mlp":
        return MlpQNetwork(shape, actions, name.units)
    if len(shape) != 3 or min(shape[:2]) < 3:
        raise GrowrlError(
            f"network: {name} needs observations of (height, width, planes), and these are "
            f"{shape}. Use a network such as mlp:100."
        )
    return ConvQNetwork(shape, actions, name.channels, name.units[0], name.bottleneck)


def _from_factory(path: str, shape: tuple[int, ...], actions: int) -> nn.Module:
    module_name, _, attribute = path.partition(":")
    try:
        module = importlib.import_module(module_name)
    except ImportError as error:
        raise GrowrlError(
            f"network: cannot import {module_name!r} ({error}). Install it, or run from its folder."
        ) from None
    if not callable(getattr(module, attribute, None)):
        names = [name for name, value in vars(module).items() if callable(value)]
        raise unknown(f"factory in {module_name}:", attribute, names)
    factory: Callable[..., object] = getattr(module, attribute)
    if _accepts(factory, shape, actions):
        net = factory(shape, actions)
    else:
        net = factory() if _accepts(factory) else None
    if not isinstance(net, nn.Module):
        raise GrowrlError(
            f"network: {path} must take (observation_shape, actions), or nothing, and return a "
            "torch.nn.Module."
        )
    return net


def _accepts(function: Callable[..., object], *arguments: object) -> bool:
    try:
        inspect.signature(function).bind(*arguments)
    except TypeError:
        return False
    return True
