"""Ranking whole dendrites, and removing one."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from growrl.surgery.analysis.calling import intercept, loss_on, run_on
from growrl.surgery.analysis.layers import Dendrite, dendrites_of, effective_weight, set_dendrites
from growrl.surgery.analysis.state import borrowed, observing
from growrl.surgery.transaction.edits import Edit


def remove_dendrite(edit: Edit, layer: nn.Module, dendrite: Dendrite) -> None:
    """Take a dendrite out, which equals zeroing its gate and the later dendrites' links to it."""
    dendrites = list(dendrites_of(layer))
    index = dendrites.index(dendrite)
    del dendrites[index]
    for position, later in enumerate(dendrites[index:], start=index):
        if position == 0:
            later.links = None
        else:
            edit.rearrange(later, "links", partial(_without_row, row=index))
    set_dendrites(layer, dendrites)


def _without_row(links: Tensor, row: int) -> Tensor:
    return torch.cat([links[:row], links[row + 1 :]])


def rank_dendrites(
    net: nn.Module, layers: Sequence[nn.Module], criterion: str, data: Sequence[Any], loss: Any
) -> list[tuple[nn.Module, Dendrite]]:
    """The layers' dendrites, each with its layer, from weakest to strongest."""
    score = {"magnitude": _magnitude, "activation": _activation, "taylor": _taylor}[criterion]
    pairs = [(layer, dendrite) for layer in layers for dendrite in dendrites_of(layer)]
    return sorted(pairs, key=lambda pair: score(net, *pair, data, loss))


def _outlets(layer: nn.Module, dendrite: Dendrite) -> list[tuple[Tensor, Any]]:
    """The parameters through which a dendrite acts, each with the index of its share."""
    dendrites = dendrites_of(layer)
    index = dendrites.index(dendrite)
    links = [later.links for later in dendrites[index + 1 :] if later.links is not None]
    return [(dendrite.gate, ...), *((tensor, index) for tensor in links)]


def _magnitude(net: nn.Module, layer: nn.Module, dendrite: Dendrite, *_: Any) -> float:
    """The norm of its weights, scaled by what lets them out, relative to the layer's own."""
    outlet = torch.stack([tensor[at] for tensor, at in _outlets(layer, dendrite)]).norm(dim=0)
    strength = (outlet * effective_weight(dendrite).flatten(1).norm(dim=1)).norm()
    return float(strength / effective_weight(layer).norm().clamp(min=1e-12))


def _activation(
    net: nn.Module, layer: nn.Module, dendrite: Dendrite, data: Sequence[Any], _: Any
) -> float:
    """How far the layer's output moves without it, relative to that output."""
    moved, whole = 0.0, 1e-12

    def visit(_: nn.Module, inputs: list[Tensor], compute: Callable[..., Any]) -> Any:
        nonlocal moved, whole
        output = compute()
        with borrowed(layer):
            remove_dendrite(Edit(layer), layer, dendrite)
            moved += float((layer.forward(inputs[0]) - output).abs().sum())
        whole += float(output.abs().sum())
        return output

    for batch in data:
        with observing(net):
            intercept([layer], visit)
            run_on(net, batch)
    return moved / whole


def _taylor(
    net: nn.Module, layer: nn.Module, dendrite: Dendrite, data: Sequence[Any], loss: Any
) -> float:
    """The first-order change of the loss, in absolute value per unit, if its outlets closed."""
    outlets, total = _outlets(layer, dendrite), 0.0
    for batch in data:
        with observing(net, grad=True):
            tensors = [tensor for tensor, _ in outlets]
            gradients = torch.autograd.grad(
                loss_on(net, loss, batch), tensors, materialize_grads=True
            )
        terms = [(t * gradient)[at] for (t, at), gradient in zip(outlets, gradients, strict=True)]
        total += float(torch.stack(terms).sum(0).abs().sum())
    return total
