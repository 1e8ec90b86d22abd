"""LayerNorm without its weight and bias: each row gets a mean of 0 and a variance of 1."""

import math

from growrl.kernels.layout import Layer
from growrl.kernels.structs import Floats
from growrl.kernels.vectors import LANES, add_up, first_lanes, fma, load, shift, splat, store, where


class Normalize(Layer):
    epsilon: float
    scales: Floats  # what each row was multiplied by


def forward(layer: Normalize, parameters: Floats) -> None:
    source, output, units = layer.source, layer.output, layer.output.units
    for row in range(output.count[0]):
        values = shift(source.values, row * source.stride)
        results = shift(output.values, row * output.stride)
        total = squares = splat(0.0)
        for column in range(0, units, LANES):
            total = total + load(values, column)
        mean = add_up(total) / units
        for column in range(0, units, LANES):
            centred = where(first_lanes(units - column), load(values, column) - mean, 0.0)
            squares = fma(centred, centred, squares)
            store(results, column, centred)
        scale = layer.scales[row] = 1 / math.sqrt(add_up(squares) / units + layer.epsilon)
        for column in range(0, units, LANES):
            store(results, column, load(results, column) * scale)


def backward(layer: Normalize, parameters: Floats) -> None:
    source, output, units = layer.source, layer.output, layer.output.units
    for row in range(output.count[0]):
        results = shift(output.values, row * output.stride)
        errors = shift(output.errors, row * output.stride)
        below = shift(source.errors, row * source.stride)
        total = along = splat(0.0)
        for column in range(0, units, LANES):
            total = total + load(errors, column)
            along = fma(load(errors, column), load(results, column), along)
        mean, slope = add_up(total) / units, add_up(along) / units
        for column in range(0, units, LANES):
            rest = (load(errors, column) - mean - load(results, column) * slope) * layer.scales[row]
            store(
                below, column, load(below, column) + where(first_lanes(units - column), rest, 0.0)
            )
