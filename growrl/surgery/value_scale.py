"""Turning a plain action head into logits for distillation, and back into values afterwards.

A softmax ignores what all actions share. So a small student can spend everything on the policy,
and the shared part, the state's value, is fitted afterwards by least squares on the features that
the head reads. That changes no action.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from growrl.surgery.calling import call, intercept, tensors_in
from growrl.surgery.layers import dendrites_of, mask_of
from growrl.surgery.state import observing
from growrl.surgery.survey import Survey

_RIDGE = 1e-6


class PlainHead:
    """A dense Linear layer whose output is the network's output."""

    def __init__(self, net: nn.Module, layer: nn.Linear) -> None:
        self._net, self._layer = net, layer
        self._tensors = list(layer.parameters())

    def to_logits(self, temperature: float, inputs: Any, policy: Tensor) -> None:
        """Drop what the actions share, and scale the rest to suit `policy` on `inputs`.

        A head that gives the teacher's values needs 1 / temperature. A fresh one would then start
        out sure of the wrong actions, and needs no scaling.
        """
        _, values = self._run(inputs)
        scales = [temperature ** (-step / 4) for step in range(5)]
        best = min(scales, key=lambda scale: float(cross_entropy(values * scale, policy)))
        self._rescale(best)

    def _rescale(self, scale: float) -> None:
        for tensor in self._tensors:
            tensor.copy_((tensor - tensor.mean(0)) * scale)

    def to_values(self, temperature: float, lessons: Iterable[tuple[Any, Tensor]]) -> None:
        """Scale logits back to advantages, then fit the best action's value to the teacher's."""
        self._rescale(temperature)
        size = self._layer.in_features + len(self._tensors) - 1
        gram, moment = torch.zeros(size, size).double(), torch.zeros(size).double()
        for inputs, teacher in lessons:
            features, own = self._run(inputs)
            gram += features.T @ features
            moment += features.T @ (teacher.amax(1) - own.amax(1)).cpu().double()
        ridge = _RIDGE * (float(gram.diagonal().mean()) or 1.0) * torch.eye(size)
        shared = torch.linalg.solve(gram + ridge, moment).to(self._layer.weight)
        self._layer.weight.add_(shared[: self._layer.in_features])
        for bias in self._tensors[1:]:
            bias.add_(shared[-1])

    def _run(self, inputs: Any) -> tuple[Tensor, Tensor]:
        """What the head reads, with a column of ones for its bias, and what it gives."""
        read = []

        def visit(_: nn.Module, inputs: list[Tensor], compute: Callable[..., Any]) -> Any:
            read.append(inputs[0].cpu().double())
            return compute()

        with observing(self._net):
            intercept([self._layer], visit)
            output = tensors_in(call(self._net, inputs))[0]
        ones = read[0].new_ones(len(output), len(self._tensors) - 1)
        return torch.cat([read[0], ones], 1), output


def plain_head(net: nn.Module) -> PlainHead | None:
    """The network's head, if on every path it ends in one and the same plain Linear layer."""
    survey = Survey(net)
    last = survey.paths[0].calls[-1][0] if survey.paths[0].calls else None
    if not isinstance(last, nn.Linear) or survey.reason("sparsify", last):
        return None
    if dendrites_of(last) or mask_of(last) is not None:
        return None
    for path in survey.paths:
        own = [output for layer, output in path.calls if layer is last]
        if len(own) != 1 or own[0].ndim != 2 or not torch.equal(own[0], path.outputs[0]):
            return None
    return PlainHead(net, last)
