"""The forward pass. A row's result never depends on which other rows are in the batch."""

from collections.abc import Callable
from typing import Any

from growrl.kernels.compiler import inlined
from growrl.kernels.inputs import read_inputs
from growrl.kernels.layout import QUAD, RELU, SIGMOID, TANH, Layer, Network
from growrl.kernels.narrow import multiply_narrow
from growrl.kernels.structs import Floats
from growrl.kernels.vectors import (
    LANES,
    WORD,
    absolute,
    at_least,
    exp,
    fma,
    load,
    load_bits,
    lowest,
    positive,
    shift,
    store,
    store_bits,
    tile,
    tiled,
    where,
)


@tiled
def _multiply(size: int) -> Callable[..., None]:
    load, splat = tile(size)

    def multiply(column: int, layer: Layer, matrix: Floats) -> None:
        """Output = bias + source x matrix, adding one matrix row for each nonzero input."""
        source, width, block = layer.source, layer.width, layer.inputs * layer.width
        values, stride, bit_sets, words = source.values, source.stride, source.bits, source.words
        sums, rows = shift(layer.output.values, column), layer.output.count[0]
        start, products = load(matrix, layer.positions * block + column), sums
        if layer.grouped:
            for row in range(rows):
                store(sums, row * width, start)
            start, products = splat(0.0), shift(layer.pooled, column)
        at, last, capacity = 0, layer.positions - 1, layer.capacity
        for position in range(layer.positions):
            weights = shift(matrix, position * block + column)
            picks = shift(layer.picks, position * layer.capacity)
            for group in range(layer.groups[position]):
                row, total = picks[group], start
                for word in range(words):
                    bits = bit_sets[row * words + word]
                    while bits:
                        cell = word * WORD + lowest(bits)
                        bits &= bits - 1
                        total = fma(values[row * stride + cell], load(weights, cell * width), total)
                store(products, at, total)
                at += width
            if layer.grouped and (position & QUAD - 1 == QUAD - 1 or position == last):
                one = shift(layer.members, (position & -QUAD) * capacity)
                two, three = shift(one, capacity), shift(one, 2 * capacity)
                four, at = shift(one, 3 * capacity), 0
                for row in range(rows):
                    total = load(products, one[row]) + load(products, two[row])
                    total = total + (load(products, three[row]) + load(products, four[row]))
                    store(sums, row * width, total + load(sums, row * width))

    return multiply


@inlined
def _activate(kind: int, value: Any) -> Any:
    if kind == SIGMOID:
        return 1.0 / (1.0 + exp(0.0 - value))
    if kind == TANH:
        return 1.0 - 2.0 / (1.0 + exp(value + value))
    if kind == RELU:
        return at_least(value, 0.0)
    return value / (1.0 + absolute(value))


@inlined
def _add_dendrites(layer: Layer, matrix: Floats) -> None:
    """Replace each dendrite's sums by its output, and add that, gated, to the layer's own."""
    lanes, width, sums = layer.lanes, layer.width, layer.output.values
    for dendrite in range(layer.dendrites):
        kind, segment = layer.activations[dendrite], (dendrite + 1) * lanes
        gates = shift(matrix, (layer.positions * layer.inputs + 1) * width + segment)
        for column in range(0, lanes, LANES):
            gate = load(gates, column)
            for row in range(layer.output.count[0]):
                here = shift(sums, row * width + column)
                value = load(here, segment)
                for earlier in range(1, dendrite + 1):
                    link = load(gates, earlier * width + column)
                    value = fma(link, load(here, earlier * lanes), value)
                output = _activate(kind, value)
                store(here, segment, output)
                store(here, 0, fma(gate, output, load(here, 0)))


@inlined
def _mark_active(layer: Layer) -> None:
    """Apply the ReLU, if there is one, and set the bits of the outputs that pass."""
    output, always = layer.output, layer.rectified - 1
    values, width, bits, words = output.values, output.stride, output.bits, output.words
    for column in range(0, layer.lanes, LANES):
        real = load_bits(layer.real, column)
        for row in range(output.count[0]):
            value = load(values, row * width + column)
            active = (positive(value) | always) & real
            store(values, row * width + column, where(active, value, 0.0))
            store_bits(bits, row * words * WORD + column, active)


def forward(net: Network, target: int, samples: int) -> None:
    """Compute every layer of the online or `target` network, and the greedy actions, `chosen`.

    The batch is the first `samples` of `inputs`, or with 0, the same batch as before.
    """
    parameters = net.target if target else net.online
    if samples:
        read_inputs(net, samples)
    for index in range(net.depth):
        layer = net.layers[index]
        matrix = shift(parameters, layer.offset)
        if layer.narrow:
            multiply_narrow(layer, matrix)
        else:
            _multiply(layer.width, (layer, matrix))
        _add_dendrites(layer, matrix)
        _mark_active(layer)
    head = net.layers[net.depth - 1].output
    for sample in range(net.samples[0]):
        values = shift(head.values, sample * head.stride)
        best, highest = 0, values[0]
        for action in range(1, net.actions):
            # As in torch, the first maximum wins, and NaN beats any number.
            better = (highest == highest) & (not values[action] <= highest)
            best = action if better else best
            highest = values[action] if better else highest
        net.chosen[sample] = best
