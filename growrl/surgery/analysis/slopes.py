"""How far a loss falls if some of a network's weights take one step down its slope."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from growrl.surgery.analysis.calling import Loss, loss_on
from growrl.surgery.analysis.state import observing

_STEP_SHARES = (1.0, 1 / 4, 1 / 16, 1 / 64, 1 / 256)


def mean_loss(net: nn.Module, data: Sequence[Any], loss: Loss) -> float:
    with observing(net):
        return sum(loss(net, batch).item() for batch in data) / len(data)


class Slope:
    """The gradient of the mean loss on `data`, at the `elements` of each named parameter.

    Attributes:
        start: That mean loss.
        steepness: The gradient's squared length.
    """

    def __init__(
        self, net: nn.Module, elements: Mapping[str, Tensor], data: Sequence[Any], loss: Loss
    ) -> None:
        self._net, self._loss, self.start = net, loss, 0.0
        self._parameters = [net.get_parameter(name) for name in elements]
        self._slopes = [torch.zeros_like(parameter) for parameter in self._parameters]
        for batch in data:
            with observing(net, grad=True):
                value = loss_on(net, loss, batch) / len(data)
                gradients = torch.autograd.grad(value, self._parameters, materialize_grads=True)
            self.start += value.item()
            for slope, own, where in zip(self._slopes, gradients, elements.values(), strict=True):
                slope += own * where
        self.steepness = sum(float(slope.double().square().sum()) for slope in self._slopes)

    @torch.no_grad()
    def best_drop(self, data: Sequence[Any], start: float) -> float:
        """The most by which one of several steps lowers the mean loss on `data` from `start`."""
        if self.steepness == 0:
            return 0.0
        # The longest step is twice the one that would take a linear loss to zero.
        longest, lowest = 2 * abs(self.start) / self.steepness, start
        origins = [parameter.clone() for parameter in self._parameters]
        for share in (*_STEP_SHARES, 0):
            for parameter, origin, slope in zip(
                self._parameters, origins, self._slopes, strict=True
            ):
                parameter.copy_(origin - share * longest * slope)
            if share:  # The last step, of no length, puts the weights back.
                lowest = min(lowest, mean_loss(self._net, data, self._loss))
        return start - lowest
