"""RMSprop and Adam, applied to a few rows at a time while their gradient is still in the cache.

A row without gradient, whose weights would not move, only has its moments decay. That is put off,
and later done by the same multiplications in the same order, so the result is the same bit for bit
whenever it is done.
"""

import math

from growrl.kernels.compiler import inlined, kernel
from growrl.kernels.layout import ADAM, CENTRED_RMSPROP, RMSPROP, Network, Tensor
from growrl.kernels.structs import Floats
from growrl.kernels.vectors import (
    LANES,
    absolute,
    at_least,
    flushed,
    fma,
    load,
    load_bits,
    positive,
    splat,
    sqrt,
    store,
    where,
)

# Smaller moments become zero, so that neither they nor their squares turn denormal.
NEGLIGIBLE = 1e-18
_NEGLIGIBLE_SQUARE = 1e-30
_MOST_OWED = 32
MOVING = -1  # in `Tensor.owed`: Adam's momentum may still move this row


@inlined
def begin_step(net: Network) -> None:
    """Count a step for every tensor that trains."""
    for index in range(net.tensor_count):
        tensor = net.tensors[index]
        tensor.steps += 1
        tensor.step_size, tensor.root_scale = tensor.rate, 1.0
        if tensor.method == ADAM:
            steps = float(tensor.steps)
            tensor.step_size /= 1 - tensor.mean_decay**steps
            tensor.root_scale /= math.sqrt(1 - tensor.square_decay**steps)


@kernel
def settle(tensor: Tensor, row: int) -> None:
    """Apply the decays that `row` is owed."""
    means, squares, owed = tensor.means, tensor.squares, tensor.owed[row]
    mean_decay, square_decay = splat(tensor.mean_decay), splat(tensor.square_decay)
    start, has_means = row * tensor.stride, tensor.method == CENTRED_RMSPROP
    for at in range(start, start + tensor.lanes, LANES):
        movable = load_bits(tensor.movable, at) if tensor.partial else -1
        mean, square = load(means, at if has_means else 0), load(squares, at)
        for _ in range(owed):
            mean, square = mean * mean_decay, square * square_decay
        store(squares, at, where(movable, flushed(square, _NEGLIGIBLE_SQUARE), load(squares, at)))
        if has_means:
            store(means, at, where(movable, flushed(mean, NEGLIGIBLE), load(means, at)))
    tensor.owed[row] = 0


@kernel
def step(tensor: Tensor, first: int, count: int, gradients: Floats, nonzero: int) -> None:
    """Update `count` rows from row `first` on. Bit i of `nonzero` is 0 if gradient row i is."""
    if not tensor.trains:
        return
    weights, means, squares, owed = tensor.weights, tensor.means, tensor.squares, tensor.owed
    stride, lanes, method, partial = tensor.stride, tensor.lanes, tensor.method, tensor.partial
    mean_decay, mean_gain = splat(tensor.mean_decay), splat(1 - tensor.mean_decay)
    square_decay, square_gain = splat(tensor.square_decay), splat(1 - tensor.square_decay)
    descent, shrink = splat(-tensor.step_size), splat(1 - tensor.rate * tensor.weight_decay)
    root_scale, epsilon = splat(tensor.root_scale), splat(tensor.epsilon)
    for index in range(count):
        row, idle = first + index, not (nonzero >> (index & 63)) & 1
        if idle and owed[row] != MOVING:
            owed[row] += 1
            if owed[row] == _MOST_OWED:
                settle(tensor, row)
            continue
        if owed[row] > 0:
            settle(tensor, row)
        momentum = splat(0.0)
        for column in range(0, lanes, LANES):
            at = row * stride + column
            gradient = direction = load(gradients, index * stride + column)
            movable = load_bits(tensor.movable, at) if partial else -1
            square = fma(square_decay, load(squares, at), square_gain * gradient * gradient)
            square = variance = flushed(square, _NEGLIGIBLE_SQUARE)
            store(squares, at, where(movable, square, load(squares, at)))
            if method != RMSPROP:
                mean = flushed(fma(mean_decay, load(means, at), mean_gain * gradient), NEGLIGIBLE)
                store(means, at, where(movable, mean, load(means, at)))
                if method == ADAM:
                    direction, momentum = mean, momentum + where(movable, absolute(mean), 0.0)
                else:
                    variance = at_least(square - mean * mean, 0.0)
            change = direction / fma(root_scale, sqrt(variance), epsilon)
            weight = fma(descent, change, load(weights, at) * shrink)
            store(weights, at, where(movable, weight, load(weights, at)))
        owed[row] = MOVING if positive(momentum) or tensor.weight_decay else 0
