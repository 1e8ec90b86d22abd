"""A linear layer with a handful of units, such as the head and the bottleneck.

Vectors along its units would be mostly padding, so its weights have a row for each unit.
"""

from growrl.kernels.layers.linear import Product, sum_bias_errors
from growrl.kernels.optimizers import EVERY_ROW, step
from growrl.kernels.structs import Floats
from growrl.kernels.vectors import LANES, add_up, clear, fma, load, shift, splat, store

MOST_UNITS = 8


def forward(layer: Product, parameters: Floats) -> None:
    source, output, cells = layer.source, layer.output, layer.source.units
    for unit in range(output.units):
        weights = shift(parameters, layer.tensor.offset + unit * source.lanes)
        bias, sums = layer.bias.values[unit], shift(output.values, unit)
        for row in range(output.count[0]):
            inputs, total, cell = shift(source.values, row * source.stride), splat(0.0), 0
            while cell < cells:
                total = fma(load(inputs, cell), load(weights, cell), total)
                cell += LANES
            sums[row * output.stride] = bias + add_up(total)


def backward(layer: Product, parameters: Floats) -> None:
    source, output, tensor, cells = layer.source, layer.output, layer.tensor, layer.source.units
    sum_bias_errors(layer)
    clear(layer.gradients, output.units * source.lanes)
    for row in range(output.count[0]):
        inputs = shift(source.values, row * source.stride)
        below = shift(source.errors, row * source.stride)
        for unit in range(output.units):
            # In Q-learning only the action that was taken has an error.
            error, cell, own = output.errors[row * output.stride + unit], 0, unit * source.lanes
            weights, gradients = shift(tensor.weights, own), shift(layer.gradients, own)
            while error != 0 and cell < cells:
                store(gradients, cell, fma(error, load(inputs, cell), load(gradients, cell)))
                if source.learns:
                    store(below, cell, fma(error, load(weights, cell), load(below, cell)))
                cell += LANES
    if tensor.trains:
        step(tensor, 0, output.units, layer.gradients, EVERY_ROW)
