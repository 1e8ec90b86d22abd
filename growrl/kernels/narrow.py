"""Layers with a handful of outputs, such as the head and the bottleneck.

Vectors along their outputs would be mostly padding, so here they run along the inputs, on a
transposed copy of the weights.
"""

from growrl.kernels.compiler import inlined
from growrl.kernels.layout import Layer
from growrl.kernels.optimizers import step
from growrl.kernels.structs import Floats
from growrl.kernels.vectors import (
    LANES,
    WORD,
    add_up,
    clear,
    fma,
    load,
    load_bits,
    shift,
    splat,
    store,
    where,
)


@inlined
def multiply_narrow(layer: Layer, matrix: Floats) -> None:
    inputs, width, source = layer.inputs, layer.width, layer.source
    values, stride, sums = source.values, source.stride, layer.output.values
    for unit in range(layer.narrow):
        weights, bias = shift(layer.transposed, unit * stride), matrix[inputs * width + unit]
        for cell in range(inputs):
            weights[cell] = matrix[cell * width + unit]
        for row in range(source.count[0]):
            total, cell = splat(0.0), 0
            while cell < inputs:
                total = fma(load(values, row * stride + cell), load(weights, cell), total)
                cell += LANES
            sums[row * width + unit] = bias + add_up(total)


@inlined
def descend_narrow(layer: Layer) -> None:
    """Update the weights and pass the errors down, after `multiply_narrow` on the same weights."""
    units, width, source, totals = layer.narrow, layer.width, layer.source, layer.pooled
    values, stride, errors = source.values, source.stride, layer.output.errors
    bit_sets, row_bits, input_errors = source.bits, source.words * WORD, source.errors
    for first in range(0, layer.inputs, LANES):
        weights, nonzero = shift(layer.transposed, first), 0
        clear(totals, units * LANES)
        for row in range(source.count[0]):
            inputs, below = load(values, row * stride + first), splat(0.0)
            for unit in range(units):
                error = errors[row * width + unit]
                below = fma(error, load(weights, unit * stride), below)
                store(totals, unit * LANES, fma(error, inputs, load(totals, unit * LANES)))
            active = load_bits(bit_sets, row * row_bits + first)
            store(input_errors, row * stride + first, where(active, below, 0.0))
            nonzero |= active
        for index in range(LANES):
            for unit in range(units):
                layer.gradients[index * width + unit] = totals[unit * LANES + index]
        step(layer.tensors[0], first, min(LANES, layer.inputs - first), layer.gradients, nonzero)
