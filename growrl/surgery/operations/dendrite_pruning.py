"""Removing a whole dendrite, and what a criterion sees of one."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from growrl.surgery.analysis.activity import Activity, read_inputs
from growrl.surgery.analysis.calling import loss_on
from growrl.surgery.analysis.layers import Dendrite, dendrites_of, effective_weight, set_dendrites
from growrl.surgery.analysis.state import observing
from growrl.surgery.transaction.edits import Edit


def remove_dendrite(edit: Edit, layer: nn.Module, dendrite: Dendrite) -> None:
    """Take a dendrite out, which equals zeroing its gate and the later dendrites' links to it."""
    dendrites = list(dendrites_of(layer))
    index = dendrites.index(dendrite)
    del dendrites[index]
    for position, later in enumerate(dendrites[index:], start=index):
        if position == 0 or later.links is None:
            later.links = None
        else:
            edit.rearrange(later, "links", lambda old: torch.cat([old[:index], old[index + 1 :]]))
    set_dendrites(layer, dendrites)


@dataclass
class WholeDendrite:
    """A dendrite as a single unit, with the attributes of `Units`, for a criterion to score.

    Its weights and activations are relative to its layer's, so that layers can be compared.
    """

    name: str
    dendrite: Dendrite
    activity: Activity

    def __post_init__(self) -> None:
        self.bias, self.dead = torch.zeros(1, 0), torch.tensor([False])
        self.outgoing = 1 / effective_weight(self.dendrite.layer).norm().clamp(min=1e-12).cpu()
        self.outgoing = self.outgoing.float().view(1, 1)

    def __len__(self) -> int:
        return 1

    @property
    def incoming(self) -> Tensor:
        """Its weights, scaled by the gates and links that let them out."""
        outlet = torch.stack([tensor[at] for tensor, at in self._outlets()]).norm(dim=0)
        weight = effective_weight(self.dendrite).flatten(1) if self.dendrite.has_drive else 1
        return torch.mul(outlet[:, None], weight).float().cpu().view(1, -1)

    @property
    def activations(self) -> Tensor:
        """How far the layer's output moves without it."""
        self.activity.require("batches")
        net, layer = self.activity.net, self.dendrite.layer
        calls = [call for b in self.activity.batches for call in read_inputs(net, [layer], b)]
        with observing(layer):
            outputs = [(x, layer.forward(x)) for _, x, _ in calls]
            remove_dendrite(Edit(layer), layer, self.dendrite)
            moved = sum(float((layer.forward(x) - y).abs().sum()) for x, y in outputs)
        return torch.tensor([[moved / sum((float(y.abs().sum()) for _, y in outputs), 1e-12)]])

    absolute_activations = activations

    @property
    def saliences(self) -> Tensor:
        """For each batch and unit, the first-order change of the loss if its outlets closed."""
        self.activity.require("batches", "loss")
        net, loss, rows = self.activity.net, self.activity.loss, []
        tensors, places = zip(*self._outlets(), strict=True)
        assert loss
        for batch in self.activity.batches:
            with observing(net, grad=True):
                value = loss_on(net, loss, batch)
                slopes = torch.autograd.grad(value, tensors, materialize_grads=True)
            terms = [(t * slope)[at] for t, slope, at in zip(tensors, slopes, places, strict=True)]
            rows.append(torch.stack(terms).sum(0))
        return torch.cat(rows).float().cpu()[:, None]

    gradients = saliences

    def _outlets(self) -> list[tuple[Tensor, Any]]:
        """The parameters through which it acts, each with the index of its share."""
        dendrites = dendrites_of(self.dendrite.layer)
        index = dendrites.index(self.dendrite)
        links = [later.links for later in dendrites[index + 1 :] if later.links is not None]
        return [(self.dendrite.gate, ...), *((tensor, index) for tensor in links)]
