"""Dendrites and masks on a Linear or convolution layer.

A layer keeps its object and its class. Only while it has dendrites or a mask does it carry a
`forward` of its own, so a wrapped network without them runs exactly the code that it ran before.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional

MASK = "weight_mask"
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "relu": torch.relu,
    "softsign": functional.softsign,
}
KINDS: dict[str, type[nn.Module]] = {"linear": nn.Linear, "conv1d": nn.Conv1d, "conv2d": nn.Conv2d}

Host = nn.Linear | nn.Conv1d | nn.Conv2d


class Dendrite(nn.Module):
    """Dendrite k of a layer: `d_k = f(D_k(x) + sum_j links[j] * d_j)`, added as `gate * d_k`.

    `weight` and `bias` have the layer's shapes, `gate` is [out] and `links` is [k, out]. All start
    as zeros. The layer computes its dendrites together, so this module is never called.
    """

    bias: nn.Parameter | None
    links: nn.Parameter | None

    def __init__(self, layer: Host, index: int, activation: str) -> None:
        super().__init__()
        like, units = layer.weight, layer.weight.shape[0]

        def zeros(*shape: int) -> nn.Parameter:
            return nn.Parameter(like.new_zeros(shape), like.requires_grad)

        self.activation = activation
        self.weight = zeros(*like.shape)
        self.register_parameter("bias", None if layer.bias is None else zeros(units))
        self.gate = zeros(units)
        self.register_parameter("links", zeros(index, units) if index else None)
        self.train(layer.training)

    def extra_repr(self) -> str:
        return self.activation


class Dendrites(nn.ModuleList):
    """A layer's dendrites. The type tells them from a user's own attribute of the same name."""


def dendrites_of(layer: nn.Module) -> Sequence[Dendrite]:
    """The layer's dendrites, oldest first."""
    found = layer._modules.get("dendrites")
    return cast(list[Dendrite], list(found)) if isinstance(found, Dendrites) else ()


def mask_of(stage: nn.Module) -> Tensor | None:
    """Which weights of a layer or dendrite remain (True), or None if it is dense."""
    # `torch.nn.utils.prune` keeps a float buffer of the same name.
    mask = stage._buffers.get(MASK)
    return mask if mask is not None and mask.dtype == torch.bool else None


def stages_of(layer: nn.Module) -> list[nn.Module]:
    """The layer and its dendrites: everything that reads the layer's input through a `weight`."""
    return [layer, *dendrites_of(layer)]


def weight_of(stage: nn.Module) -> Tensor:
    """The stored weight of a layer or dendrite, masked or not."""
    return cast(Tensor, stage.weight)


def effective_weight(stage: nn.Module) -> Tensor:
    """The weight that a layer or dendrite computes with."""
    mask = mask_of(stage)
    return weight_of(stage) if mask is None else weight_of(stage) * mask


def kind_of(module: nn.Module) -> str:
    """The module's kind, as a blueprint names it."""
    if type(module) is nn.Identity:
        return "identity"
    return next((kind for kind, base in KINDS.items() if isinstance(module, base)), "other")


def is_stock(module: nn.Module) -> bool:
    """Whether this is a Linear or convolution that computes just what torch's own does."""
    base = KINDS.get(kind_of(module))
    return base is not None and all(
        getattr(type(module), method, None) is getattr(base, method, None)
        for method in ("forward", "_conv_forward")
    )


def set_dendrites(layer: nn.Module, dendrites: Sequence[Dendrite]) -> None:
    """Make `dendrites` the layer's dendrites."""
    if dendrites:
        layer.dendrites = Dendrites(dendrites).train(layer.training)
    elif dendrites_of(layer):
        del layer.dendrites
    _choose_forward(layer)


def set_mask(layer: nn.Module, stage: nn.Module, mask: Tensor | None) -> None:
    """Give `stage`, which is `layer` or one of its dendrites, this mask or none."""
    if mask is not None:
        stage.register_buffer(MASK, mask)
    elif mask_of(stage) is not None:
        delattr(stage, MASK)
    _choose_forward(layer)


def has_foreign_forward(layer: nn.Module) -> bool:
    """Whether something other than growrl has replaced this instance's `forward`."""
    forward = vars(layer).get("forward")
    return forward is not None and getattr(forward, "func", None) is not _forward


def _choose_forward(layer: nn.Module) -> None:
    if dendrites_of(layer) or mask_of(layer) is not None:
        # Unlike a closure, a partial follows the layer into a deep copy.
        vars(layer)["forward"] = partial(_forward, cast(Host, layer))
    elif not has_foreign_forward(layer):
        vars(layer).pop("forward", None)


def _forward(layer: Host, input: Tensor) -> Tensor:
    # The layer's own product stays apart from the dendrites', so growing changes no bit of it.
    if mask_of(layer) is None:
        output: Tensor = type(layer).forward(layer, input)  # type: ignore[arg-type]
    else:
        output = _product(layer, input, effective_weight(layer), layer.bias)
    dendrites = dendrites_of(layer)
    if not dendrites:
        return output
    per_unit = (-1,) + (1,) * (layer.weight.ndim - 2)
    earlier: list[Tensor] = []
    for dendrite, drive in zip(dendrites, _drives(layer, dendrites, input), strict=True):
        if dendrite.links is not None:
            for index, signal in enumerate(earlier):
                drive = drive + dendrite.links[index].view(per_unit) * signal
        earlier.append(ACTIVATIONS[dendrite.activation](drive))
        output = output + dendrite.gate.view(per_unit) * earlier[-1]
    return output


def _drives(layer: Host, dendrites: Sequence[Dendrite], input: Tensor) -> Sequence[Tensor]:
    """Each dendrite's `D_k(x)`, from one wide product unless groups would interleave them."""
    if len(dendrites) == 1 or getattr(layer, "groups", 1) > 1:
        return [_product(layer, input, effective_weight(d), d.bias) for d in dendrites]
    biases: list[Tensor] = [d.bias for d in dendrites if d.bias is not None]
    weight = torch.cat([effective_weight(d) for d in dendrites])
    joined = _product(layer, input, weight, torch.cat(biases) if biases else None)
    return joined.chunk(len(dendrites), dim=1 - weight.ndim)


def _product(layer: Host, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if isinstance(layer, nn.Linear):
        return functional.linear(input, weight, bias)
    output: Tensor = layer._conv_forward(input, weight, bias)
    return output


def has_torchs_forward(module: nn.Module) -> bool:
    """Whether its class computes with torch's own code. Code from `exec` may name no module."""
    return str(getattr(type(module).forward, "__module__", "")).startswith("torch.nn.")
