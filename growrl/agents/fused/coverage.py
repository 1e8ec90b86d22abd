"""Which networks and optimizers the kernels can run."""

import math
import sys

import numpy as np
import torch
from numpy.typing import DTypeLike
from torch import nn

from growrl.agents.networks import ConvQNetwork, MlpQNetwork
from growrl.kernels.layout import KERNEL, MAX_PLANES
from growrl.surgery.analysis.layers import (
    Dendrite,
    dendrites_of,
    has_foreign_forward,
    is_stock,
    weight_of,
)
from growrl.surgery.analysis.state import is_wrapped, wrapping_of

_OPTIMIZERS = (torch.optim.RMSprop, torch.optim.Adam, torch.optim.AdamW)
_UNSUPPORTED_OPTIONS = ("momentum", "amsgrad", "maximize")


def layers_of(net: nn.Module) -> list[nn.Module]:
    """The layers of a built-in network, from input to output."""
    if isinstance(net, MlpQNetwork):
        return [*net.hidden, net.head]
    assert isinstance(net, ConvQNetwork)
    layers = net.conv, net.bottleneck, net.hidden, net.head
    return [layer for layer in layers if not isinstance(layer, nn.Identity)]


def skip_reason(
    net: nn.Module, optimizer: torch.optim.Optimizer, dtype: DTypeLike, device: torch.device | str
) -> str | None:
    """Why the kernels cannot train `net` on observations of `dtype`, or None if they can."""
    if torch.device(device).type != "cpu":
        return f"it runs on the CPU, and the device is {device}"
    if sys.byteorder != "little":
        return "it needs a little-endian processor"
    return _network_reason(net, np.dtype(dtype)) or _optimizer_reason(optimizer)


def misfit(net: nn.Module, target: nn.Module | None, shape: tuple[int, ...]) -> str | None:
    """Which sizes disagree, if any. The kernels check no index, so none may."""
    if target is not None and _sizes(target) != _sizes(net):
        return "the target network differs from the online one in structure"
    convolutional = isinstance(net, ConvQNetwork)
    if convolutional and (len(shape) != 3 or min(shape[:2]) < KERNEL):
        return f"its convolution takes observations of (height, width, planes), not {shape}"
    inputs, positions = math.prod(shape), 1
    if convolutional:
        inputs, positions = shape[2], (shape[0] - KERNEL + 1) * (shape[1] - KERNEL + 1)
    for layer in layers_of(net):
        if isinstance(layer, nn.Linear):
            inputs, positions = inputs * positions, 1
        if weight_of(layer).shape[1] != inputs:
            return f"the network's layers do not fit observations of {shape}"
        inputs = len(weight_of(layer))
    return None


def _sizes(net: nn.Module) -> dict[str, torch.Size]:
    return {name: parameter.shape for name, parameter in net.named_parameters()}


def _network_reason(net: nn.Module, dtype: np.dtype[np.generic]) -> str | None:
    if type(net) not in (ConvQNetwork, MlpQNetwork):
        return f"it covers the built-in conv and mlp networks, not {type(net).__name__}"
    if is_wrapped(net) and wrapping_of(net).action_values:
        return "it takes the network's outputs as they are, with no action_values function"
    if dtype not in (np.bool_, np.uint8, np.float32):
        return f"it takes boolean, uint8 or float32 observations, not {dtype}"
    if isinstance(net, ConvQNetwork):
        if dtype != np.bool_:
            return f"its convolution takes boolean observations, not {dtype}"
        if (planes := net.conv.weight.shape[1]) > MAX_PLANES:
            return f"its convolution takes at most {MAX_PLANES} planes, not {planes}"
    if any(parameter.dtype != torch.float32 for parameter in net.parameters()):
        return "it computes in float32, and the network does not"
    names = {module: name for name, module in net.named_modules()}
    for layer in layers_of(net):
        if not _is_as_built(layer, names[layer]):
            return f"the layer {names[layer]!r} is not of the kind that the network was built with"
        for dendrite in dendrites_of(layer):
            if type(dendrite) is not Dendrite:
                return f"it covers additive dendrites, not {type(dendrite).__name__}"
    return None


def _is_as_built(layer: nn.Module, name: str) -> bool:
    if not is_stock(layer) or has_foreign_forward(layer):
        return False
    side = {"conv": KERNEL, "bottleneck": 1}.get(name)
    if side is None:
        return isinstance(layer, nn.Linear) and layer.bias is not None
    return (
        isinstance(layer, nn.Conv2d)
        and layer.bias is not None
        and (layer.kernel_size, layer.padding, layer.groups) == ((side, side), (0, 0), 1)
        and layer.stride == layer.dilation == (1, 1)
    )


def _optimizer_reason(optimizer: torch.optim.Optimizer) -> str | None:
    name = type(optimizer).__name__
    if type(optimizer) not in _OPTIMIZERS:
        return f"it covers RMSprop, Adam and AdamW, not {name}"
    for group in optimizer.param_groups:
        for option in _UNSUPPORTED_OPTIONS:
            if group.get(option):
                return f"it does not cover {name} with {option}"
        decoupled = name == "AdamW" or group.get("decoupled_weight_decay")
        if group["weight_decay"] and not decoupled:
            return f"it does not cover {name} with weight_decay"
        if not group["eps"] > 0:
            return f"it needs {name}'s eps to be above 0"
    return None
