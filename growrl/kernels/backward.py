"""The backward pass, which updates each row of weights as soon as it is done with it."""

from collections.abc import Callable
from typing import Any

from growrl.kernels.compiler import inlined
from growrl.kernels.layout import BIAS, GATE, LINKS, RELU, SIGMOID, TANH, Layer, Network
from growrl.kernels.narrow import descend_narrow
from growrl.kernels.optimizers import NEGLIGIBLE, begin_step, step
from growrl.kernels.structs import Floats
from growrl.kernels.vectors import (
    BLOCK,
    CHUNK,
    LANES,
    WORD,
    absolute,
    clear,
    dot,
    flushed,
    fma,
    load,
    lowest,
    no_columns,
    positive,
    shift,
    splat,
    store,
    tile,
    tiled,
    transposed,
    where,
)


@tiled
def _differentiate(size: int) -> Callable[..., None]:
    load, splat = tile(size)

    def differentiate(column: int, layer: Layer, matrix: Floats, position: int, first: int) -> None:
        """Gradients of the CHUNK matrix rows from input `first` on, and of those inputs.

        Both need only the groups in which the input is nonzero, which `layer.columns` lists.
        """
        source, width, groups = layer.source, layer.width, layer.groups[position]
        values, input_errors, stride = source.values, source.errors, source.stride
        picks, propagates = shift(layer.picks, position * layer.capacity), layer.propagates
        errors = shift(layer.output.errors, column)
        if layer.grouped:
            pooled, first_run = shift(layer.pooled, column), position * layer.capacity
            if first == 0:
                known = 0
                for run in range(first_run, first_run + layer.run_counts[position]):
                    group, bits = layer.run_groups[run], layer.runs[run] & (1 << BLOCK) - 1
                    block = shift(errors, (layer.runs[run] >> BLOCK) * width)
                    total = load(pooled, group * width) if group < known else splat(0.0)
                    known = max(known, group + 1)
                    while bits:
                        total = total + load(block, lowest(bits) * width)
                        bits &= bits - 1
                    store(pooled, group * width, total)
            errors = pooled
        for index in range(min(CHUNK, layer.inputs - first)):
            cell, total = first + index, splat(0.0)
            weights = load(matrix, (position * layer.inputs + cell) * width + column)
            for word in range((groups + WORD - 1) >> 6):
                bits = layer.columns[word * CHUNK + index]
                while bits:
                    group = word * WORD + lowest(bits)
                    bits &= bits - 1
                    at, error = picks[group] * stride + cell, load(errors, group * width)
                    total = fma(values[at], error, total)
                    if propagates:
                        input_errors[at] += dot(weights, error)
            store(layer.gradients, index * width + column, total)

    return differentiate


@inlined
def _list_groups(layer: Layer, position: int, first: int) -> int:
    """Fill `layer.columns` for CHUNK inputs, and return a bit for each that is nonzero anywhere."""
    groups, picks = layer.groups[position], shift(layer.picks, position * layer.capacity)
    bit_sets, words = shift(layer.source.bits, first >> 6), layer.source.words
    nonzero = 0
    for word in range((groups + WORD - 1) >> 6):
        columns = no_columns()
        for group in range(word * WORD, min(groups, (word + 1) * WORD)):
            bits = bit_sets[picks[group] * words] >> (first & 63)
            columns = transposed(columns, group & 63, bits)
            nonzero |= bits
        store(layer.columns, word * CHUNK, columns)
    return nonzero


@inlined
def _slope(kind: int, output: Any) -> Any:
    """An activation's derivative, from its output."""
    if kind == SIGMOID:
        return output * (1.0 - output)
    if kind == TANH:
        return 1.0 - output * output
    if kind == RELU:
        return where(positive(output), splat(1.0), 0.0)
    rest = 1.0 - absolute(output)
    return rest * rest


@inlined
def _through_dendrites(layer: Layer, matrix: Floats) -> None:
    """Fill the dendrites' segments of the errors, and the gradients of the gates and links.

    The gradients' rows are the gates, then the links from each dendrite, as in the matrix.
    """
    lanes, width, output = layer.lanes, layer.width, layer.output
    for segment in range(layer.dendrites, 0, -1):
        kind, own = layer.activations[segment - 1], segment * lanes
        for column in range(0, lanes, LANES):
            gates = shift(matrix, (layer.positions * layer.inputs + 1) * width + column)
            values, errors = shift(output.values, column), shift(output.errors, column)
            end, total = output.count[0] * width, splat(0.0)
            for at in range(0, end, width):
                value, error = load(values, at + own), load(errors, at)
                total = fma(value, error, total)
                error = error * load(gates, own)
                for later in range(own + lanes, width, lanes):
                    error = fma(
                        load(gates, segment * width + later), load(errors, at + later), error
                    )
                store(errors, at + own, flushed(error * _slope(kind, value), NEGLIGIBLE))
            store(layer.gradients, own + column, total)
            for earlier in range(1, segment):
                total = splat(0.0)
                for at in range(0, end, width):
                    total = fma(load(values, at + earlier * lanes), load(errors, at + own), total)
                store(layer.gradients, earlier * width + own + column, total)


@inlined
def _step_neurons(layer: Layer) -> None:
    """Update the gates and links, whose gradients are ready, and then the biases."""
    segments, width, gradients = layer.dendrites + 1, layer.width, layer.gradients
    errors = layer.output.errors
    for segment in range(segments):
        own = shift(gradients, segment * layer.lanes)
        step(layer.tensors[GATE * segments + segment], 0, 1, own, -1)
        step(layer.tensors[LINKS * segments + segment], 0, segment - 1, shift(own, width), -1)
        for column in range(0, layer.lanes, LANES):
            total = splat(0.0)
            for row in range(layer.output.count[0]):
                total = total + load(errors, row * width + segment * layer.lanes + column)
            store(own, column, total)
        step(layer.tensors[BIAS * segments + segment], 0, 1, own, -1)


@inlined
def _step_weights(layer: Layer, matrix: Floats) -> None:
    """Update the weights, and pass the errors down if a layer below needs them."""
    if layer.propagates:
        clear(layer.source.errors, layer.source.count[0] * layer.source.stride)
    for position in range(layer.positions):
        for first in range(0, layer.inputs, CHUNK):
            nonzero = _list_groups(layer, position, first)
            _differentiate(layer.width, (layer, matrix, position, first))
            row, count = position * layer.inputs + first, min(CHUNK, layer.inputs - first)
            for segment in range(layer.dendrites + 1):
                gradients = shift(layer.gradients, segment * layer.lanes)
                step(layer.tensors[segment], row, count, gradients, nonzero)


def descend(net: Network) -> None:
    """Take one optimizer step, given the errors of the last layer after a forward pass."""
    begin_step(net)
    for index in range(net.depth - 1, -1, -1):
        layer = net.layers[index]
        matrix = shift(net.online, layer.offset)
        _through_dendrites(layer, matrix)
        _step_neurons(layer)
        if layer.narrow:
            descend_narrow(layer)
        else:
            _step_weights(layer, matrix)
        if not layer.propagates:
            break
