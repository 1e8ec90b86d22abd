"""From a row for each distinct patch to a row for each sample, with its positions side by side."""

from growrl.kernels.layers.patches import Patches
from growrl.kernels.layout import Layer
from growrl.kernels.structs import Floats
from growrl.kernels.vectors import LANES, first_lanes, load, shift, store, where


class Spread(Layer):
    patches: Patches


def forward(layer: Spread, parameters: Floats) -> None:
    source, output, patches = layer.source, layer.output, layer.patches
    units, capacity, positions = source.units, patches.capacity, patches.positions
    # A vector may reach past its position. What lies there is written later, or is padding.
    for column in range(units - 1 & -LANES, -1, -LANES):
        values, stride = shift(source.values, column), source.stride
        for sample in range(output.count[0]):
            own = shift(output.values, sample * output.stride + column)
            rows = shift(patches.rows, sample)
            for position in range(positions):
                store(own, position * units, load(values, rows[position * capacity] * stride))


def backward(layer: Spread, parameters: Floats) -> None:
    source, output, patches = layer.source, layer.output, layer.patches
    units, capacity, positions = source.units, patches.capacity, patches.positions
    for column in range(0, units, LANES):
        errors, stride = shift(source.errors, column), source.stride
        real = first_lanes(units - column)
        for sample in range(output.count[0]):
            own = shift(output.errors, sample * output.stride + column)
            rows = shift(patches.rows, sample)
            for position in range(positions):
                at = rows[position * capacity] * stride
                store(errors, at, load(errors, at) + where(real, load(own, position * units), 0.0))
