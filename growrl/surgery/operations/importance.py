"""How much each unit matters. A criterion is one function from groups to a score per unit."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from growrl.errors import GrowrlError
from growrl.surgery.analysis.calling import Loss, intercept, loss_on, run_on
from growrl.surgery.analysis.groups import Group, known_layout
from growrl.surgery.analysis.layers import dendrites_of, effective_weight, mask_of
from growrl.surgery.analysis.layouts import own_tensors
from growrl.surgery.analysis.positions import Site, along, collapse
from growrl.surgery.analysis.state import observing
from growrl.surgery.operations.resizing import groups_of

Scores = dict[Group, Tensor]


def magnitude(net: nn.Module, groups: Sequence[Group], data: Sequence[Any], loss: Any) -> Scores:
    """The norm of a unit's incoming weights times that of its outgoing ones.

    Unlike either norm alone, the product stays the same when a ReLU unit is rescaled.
    """
    scores = {}
    for group in groups:
        incoming = sum(_incoming(maker) for maker in group.makers)
        outgoing = _by_unit(group, {layer: _outgoing(layer) for layer in group.readers})
        scores[group] = (incoming * outgoing).sqrt()
    return scores


def _squares(layer: nn.Module, key: str) -> Tensor:
    """The squares of one of the layer's parameters, plus its dendrites' as far as gates let in."""
    masked = key == "weight" and mask_of(layer) is not None
    squares = (effective_weight(layer) if masked else getattr(layer, key)).detach().float().square()
    for dendrite in dendrites_of(layer) if key == "weight" else ():
        gated = effective_weight(dendrite) * along(dendrite.gate, 0, dendrite.weight)
        squares = squares + gated.detach().float().square()
    return squares


def _trained(layer: nn.Module, keys: Any) -> list[str]:
    return [key for key in keys if isinstance(own_tensors(layer).get(key), nn.Parameter)]


def _incoming(layer: nn.Module) -> Tensor:
    axes = known_layout(layer).outputs
    sums = [collapse(_squares(layer, key), axes[key]).sum(1) for key in _trained(layer, axes)]
    return torch.stack(sums).sum(0).cpu()


def _outgoing(layer: nn.Module) -> Tensor:
    axes, sums = known_layout(layer).inputs, []
    for key in _trained(layer, axes):
        parts = _squares(layer, key).chunk(groups_of(layer))
        sums.append(torch.cat([collapse(part, axes[key]).sum(1) for part in parts]))
    return torch.stack(sums).sum(0).cpu()


def _by_unit(group: Group, by_position: dict[nn.Module, Tensor]) -> Tensor:
    """Add up values [positions, ...] at the readers' inputs into [units, ...]."""
    return torch.stack(
        [_gather(group.sites[layer], group.width, values) for layer, values in by_position.items()]
    ).sum(0)


def _gather(site: Site, width: int, values: Tensor) -> Tensor:
    own, values = site.units >= 0, values.float().cpu()
    return values.new_zeros(width, *values.shape[1:]).index_add_(0, site.units[own], values[own])


def activation(net: nn.Module, groups: Sequence[Group], data: Sequence[Any], loss: Any) -> Scores:
    """A unit's mean absolute value where other layers read it: after its activation function.

    A group that the batches do not reach scores 1 throughout, since nothing is known against it.
    """
    totals = {group: torch.zeros(2, group.width) for group in groups}

    def visit(layer: nn.Module, inputs: list[Tensor], compute: Callable[..., Any]) -> Any:
        for group in groups:
            if site := group.sites.get(layer):
                values = collapse(inputs[0], site.axis).abs().float()
                counts = values.new_full((len(values),), values.shape[1])
                totals[group] += _gather(
                    site, group.width, torch.stack([values.sum(1), counts], 1)
                ).T
        return compute()

    for batch in data:
        with observing(net):
            intercept({layer for group in groups for layer in group.readers}, visit)
            run_on(net, batch)
    return {g: torch.where(count > 0, total / count, 1.0) for g, (total, count) in totals.items()}


def taylor(net: nn.Module, groups: Sequence[Group], data: Sequence[Any], loss: Loss) -> Scores:
    """The first-order change of the loss if the unit were masked, in absolute value per sample."""
    scores = {group: torch.zeros(group.width) for group in groups}
    seen: list[tuple[nn.Module, Tensor]] = []

    def visit(layer: nn.Module, inputs: list[Tensor], compute: Callable[..., Any]) -> Any:
        if not torch.is_grad_enabled():
            return compute()
        # A copy of its own, so that the gradient is that through this reader alone.
        seen.append((layer, inputs[0].clone().requires_grad_()))
        return compute(seen[-1][1])

    for batch in data:
        seen.clear()
        with observing(net, grad=True):
            intercept({layer for group in groups for layer in group.readers}, visit)
            value = loss_on(net, loss, batch)
            if not seen:
                raise GrowrlError(
                    "The loss does not run `net`. Compute it from its first argument."
                )
            gradients = torch.autograd.grad(value, [x for _, x in seen], materialize_grads=True)
        for (layer, x), gradient in zip(seen, gradients, strict=True):
            for group in groups:
                if site := group.sites.get(layer):
                    products = (x.detach() * gradient).movedim(site.axis, 0)
                    samples = products.shape[1] if products.ndim > 1 else 1
                    by_sample = products.reshape(len(products), samples, -1).sum(2)
                    scores[group] += _gather(site, group.width, by_sample).abs().sum(1)
    return scores


CRITERIA: dict[str, Callable[[nn.Module, Sequence[Group], Sequence[Any], Any], Scores]] = {
    "magnitude": magnitude,
    "taylor": taylor,
    "activation": activation,
}
