from collections.abc import Sequence

from torch import Tensor

from growrl.surgery.analysis.dendrites.sparse import SparseDendrite
from growrl.surgery.analysis.layers import ACTIVATIONS


class GatingDendrite(SparseDendrite):
    """A sparse dendrite that multiplies its unit's input, where an additive one adds to it.

    On a convolution it reads context from outside the unit's field: the mean of its drive along the
    unit's row, plus that along its column.
    """

    def forward(self, x: Tensor, output: Tensor, earlier: Sequence[Tensor]) -> Tensor:
        drive = self.drive(x, earlier)
        if lines := [drive.mean(-axis, True) for axis in range(1, self.weight.ndim - 1)]:
            drive = sum(lines[1:], lines[0])
        return output * ACTIVATIONS[self.activation](drive)
