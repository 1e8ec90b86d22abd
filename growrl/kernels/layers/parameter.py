"""A bias, a gate or any other parameter that is no product's weights, as one row."""

from growrl.kernels.layout import Layer, Tensor
from growrl.kernels.optimizers import EVERY_ROW, step
from growrl.kernels.structs import Floats
from growrl.kernels.vectors import shift


class Parameter(Layer):
    tensor: Tensor


def forward(layer: Parameter, parameters: Floats) -> None:
    layer.output.values = shift(parameters, layer.tensor.offset)


def backward(layer: Parameter, parameters: Floats) -> None:
    step(layer.tensor, 0, 1, layer.output.errors, EVERY_ROW)
