"""A linear layer on the convolution's flattened output, which stays in the rows of its patches.

Each position has its own rows of weights. There, the samples that show the same patch are a group,
which is multiplied once, forward and back.
"""

from collections.abc import Callable

from growrl.kernels.layers.groups import Groups
from growrl.kernels.layers.linear import Linear, add_row, descend, mark_nonzero, sum_bias_errors
from growrl.kernels.structs import Floats, Indices
from growrl.kernels.vectors import LANES, by_span, clear, load, prefetch, shift, store, tile


class Grouped(Linear):
    """The output's errors have as many rows again as there are samples, for the groups' sums."""

    groups: Groups
    shared: Floats  # scratch: two rows
    error_rows: Indices  # scratch: each group's


def forward(layer: Grouped, parameters: Floats) -> None:
    """The empty patch is so common that all samples get its product, and the others take it off."""
    output, shared = layer.output, layer.shared
    mark_nonzero(layer.source)
    clear(output.values, output.count[0] * output.stride)
    clear(shared, output.lanes)
    _multiply(output.span, (layer, shift(parameters, layer.tensor.offset)))
    for column in range(0, output.units, LANES):
        start = load(shared, column) + load(layer.bias.values, column)
        for at in range(column, output.count[0] * output.stride, output.stride):
            store(output.values, at, start + load(output.values, at))


@by_span
def _multiply(span: int) -> Callable[..., None]:
    load, splat = tile(span)

    def multiply(layer: Grouped, weights: Floats) -> None:
        source, groups, lanes = layer.source, layer.groups, layer.output.lanes
        inputs = source.values, source.stride, source.bits, source.words
        sums, stride, shared = layer.output.values, layer.output.stride, layer.shared
        without_empty, picks, heads = shift(shared, lanes), groups.picks, groups.heads
        for position in range(groups.patches.positions):
            empty, links = (
                groups.firsts[position],
                shift(groups.links, position * groups.patches.capacity),
            )
            ahead = block = source.units * lanes
            for column in range(0, lanes, span):
                total = splat(0.0)
                if heads[empty] >= 0:
                    total = add_row(total, inputs, 0, shift(weights, column), lanes)
                store(shared, column, load(shared, column) + total)
                store(without_empty, column, 0.0 - total)
            for group in range(empty + 1, groups.firsts[position + 1]):
                column = 0
                if ahead < 2 * block:  # a little of the next position's weights
                    prefetch(weights, ahead, 2 * span)
                    ahead += 2 * span
                while column < lanes:
                    total = load(without_empty, column)
                    total = add_row(total, inputs, picks[group], shift(weights, column), lanes)
                    sample = heads[group]
                    while sample >= 0:
                        at = sample * stride + column
                        store(sums, at, load(sums, at) + total)
                        sample = links[sample]
                    column += span
            weights = shift(weights, block)

    return multiply


def backward(layer: Grouped, parameters: Floats) -> None:
    groups = layer.groups
    sum_bias_errors(layer)
    for position in range(groups.patches.positions):
        first = groups.firsts[position]
        first += groups.heads[first] < 0
        count = groups.firsts[position + 1] - first
        _pool_errors(layer.output.span, (layer, position, first, count))
        picks = shift(groups.picks, first)
        descend(layer, position * layer.source.units, picks, layer.error_rows, count)


@by_span
def _pool_errors(span: int) -> Callable[..., None]:
    load, splat = tile(span)

    def pool_errors(layer: Grouped, position: int, first: int, count: int) -> None:
        """Find or make, for `count` groups from `first` on, a row with their samples' errors."""
        groups, errors, stride = layer.groups, layer.output.errors, layer.output.stride
        spare = groups.patches.capacity
        links = shift(groups.links, position * spare)
        for index in range(count):
            layer.error_rows[index] = head = groups.heads[first + index]
            if links[head] < 0:
                continue
            for column in range(0, layer.output.lanes, span):
                sample, total = head, splat(0.0)
                while sample >= 0:
                    total = total + load(errors, sample * stride + column)
                    sample = links[sample]
                store(errors, spare * stride + column, total)
            layer.error_rows[index] = spare
            spare += 1

    return pool_errors
