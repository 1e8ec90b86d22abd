import math

import torch
from torch import Tensor

from growrl.surgery.analysis.layers import Dendrite, Host


class SparseDendrite(Dendrite):
    """An additive dendrite that reads only a few random inputs: the square root of its unit's."""

    def connections(self, layer: Host) -> Tensor:
        order = torch.rand(layer.weight.shape).flatten(1).argsort(1)
        return (order < math.isqrt(order.shape[1])).view(layer.weight.shape)
