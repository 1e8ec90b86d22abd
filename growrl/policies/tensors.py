"""Between a network's tensors and a policy's, in which a layer's dendrites are stacked."""

import numpy as np
import torch
from torch import Tensor, nn

from growrl.errors import GrowrlError
from growrl.format.encoding import Array, Weights
from growrl.format.graph import member
from growrl.surgery.analysis.layers import MASK, mask_of, stacked_dendrites
from growrl.surgery.analysis.layouts import own_tensors


def to_array(tensor: Tensor) -> Array:
    """A copy as float32, int64 or bool, the types that a policy computes with."""
    dtype = torch.float32 if tensor.is_floating_point() else torch.int64
    return (
        tensor.detach()
        .to("cpu", torch.bool if tensor.dtype == torch.bool else dtype)
        .numpy()
        .copy()
    )


def stored_modules(net: nn.Module) -> dict[str, nn.Module]:
    """Every module but the additive dendrites, which are stored with their layers."""
    dendrites = {dendrite for module in net.modules() for dendrite in stacked_dendrites(module)}
    return {name: module for name, module in net.named_modules() if module not in dendrites}


def weights_of(net: nn.Module) -> Weights:
    """The network's parameters and buffers. One that no file can hold is an error."""
    tensors: dict[str, Array] = {}
    masks: dict[str, Array] = {}
    buffers, tied = set(), {}
    first_names: dict[Tensor, str] = {}
    for layer, module in stored_modules(net).items():
        for key, tensor in own_tensors(module).items():
            name = member(layer, key)
            if tensor.is_complex() or tensor.is_meta or tensor.layout != torch.strided:
                raise GrowrlError(f"Cannot export {name!r}. A policy holds dense, real tensors.")
            tensors[name] = to_array(tensor)
            if first_names.setdefault(tensor, name) != name:
                tied[name] = first_names[tensor]
            elif not (isinstance(tensor, nn.Parameter) and tensor.is_floating_point()):
                buffers.add(name)
        if (mask := mask_of(module)) is not None:
            masks[member(layer, "weight")] = to_array(mask)
        _stack_dendrites(layer, module, tensors, masks)
    for name, present in masks.items():
        tensors[name] = np.where(present, tensors[name], np.float32(0))
    for name, array in tensors.items():
        if tied.get(name, name) not in buffers and not np.isfinite(array).all():
            raise GrowrlError(
                f"Cannot export: {name!r} holds NaN or infinity as float32. "
                "Export the network from before its training diverged."
            )
    return Weights(tensors, masks, buffers, tied)


def _stack_dendrites(
    layer: str, module: nn.Module, tensors: dict[str, Array], masks: dict[str, Array]
) -> None:
    dendrites = stacked_dendrites(module)
    for key in ("weight", "bias", "gate", "links"):
        parts = [part for dendrite in dendrites if (part := getattr(dendrite, key)) is not None]
        if parts:
            tensors[member(layer, f"dendrites.{key}")] = np.concatenate([*map(to_array, parts)])
    found = [mask_of(dendrite) for dendrite in dendrites]
    if any(mask is not None for mask in found):
        dense = np.ones(dendrites[0].weight.shape, np.bool_)
        parts = [dense if mask is None else to_array(mask) for mask in found]
        masks[member(layer, "dendrites.weight")] = np.concatenate(parts)


def scratch_buffers(net: nn.Module) -> set[str]:
    """The buffers that the network itself keeps out of its `state_dict`."""
    return {
        member(layer, key)
        for layer, module in net.named_modules()
        for key in module._non_persistent_buffers_set
    }


def unstacked(weights: Weights, net: nn.Module) -> dict[str, Array]:
    """The policy's tensors and masks by their names in `net`, which has its structure."""
    arrays = dict(weights.tensors)
    for layer, module in stored_modules(net).items():
        if mask_of(module) is not None:
            arrays[member(layer, MASK)] = weights.masks[member(layer, "weight")]
        dendrites, stack = stacked_dendrites(module), member(layer, "dendrites")
        for key in ("weight", "bias", "gate", "links"):
            start, stacked = 0, arrays.pop(f"{stack}.{key}", None) if dendrites else None
            for k, dendrite in enumerate(dendrites):
                if stacked is None or getattr(dendrite, key) is None:
                    continue
                rows = slice(start, start := start + len(getattr(dendrite, key)))
                arrays[f"{stack}.{k}.{key}"] = stacked[rows]
                if key == "weight" and mask_of(dendrite) is not None:
                    arrays[f"{stack}.{k}.{MASK}"] = weights.masks[f"{stack}.weight"][rows]
    return arrays
