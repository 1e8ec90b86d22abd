"""Activations and arithmetic, unit by unit. An operand of one row stands for every row."""

from typing import Any

from growrl.kernels.compiler import kernel
from growrl.kernels.layout import Layer, Rows
from growrl.kernels.optimizers import NEGLIGIBLE
from growrl.kernels.structs import Floats
from growrl.kernels.vectors import (
    LANES,
    absolute,
    at_least,
    exp,
    first_lanes,
    flushed,
    load,
    positive,
    shift,
    splat,
    store,
    where,
)

OPERATIONS = (
    *("relu", "add", "mul", "sub", "div"),
    *("sigmoid", "tanh", "softsign", "abs", "leaky_relu", "elu"),
)
_RELU, _ADD, _MUL, _SUB, _DIV, _SIGMOID, _TANH, _SOFTSIGN, _ABS, _LEAKY_RELU, _ELU = range(11)


class Elementwise(Layer):
    operation: int
    other: Rows  # the second operand, or the slope of a leaky ReLU or an ELU


@kernel
def _result(operation: int, x: Any, other: Any) -> Any:
    if operation == _RELU:
        return at_least(x, 0.0)
    if operation == _ADD:
        return x + other
    if operation == _MUL:
        return x * other
    if operation == _SUB:
        return x - other
    if operation == _DIV:
        return x / other
    if operation == _SIGMOID:
        return 1.0 / (1.0 + exp(0.0 - x))
    if operation == _TANH:
        return 1.0 - 2.0 / (1.0 + exp(x + x))
    if operation == _SOFTSIGN:
        return x / (1.0 + absolute(x))
    if operation == _ABS:
        return absolute(x)
    return where(positive(x), x, other * (x if operation == _LEAKY_RELU else exp(x) - 1.0))


@kernel
def _errors(operation: int, x: Any, other: Any, result: Any, error: Any) -> tuple[Any, Any]:
    """Those of both operands, given the result's."""
    if operation == _RELU:
        return where(positive(result), error, 0.0), error
    if operation == _ADD:
        return error, error
    if operation == _MUL:
        return error * other, error * x
    if operation == _SUB:
        return error, 0.0 - error
    if operation == _DIV:
        return error / other, 0.0 - error * result / other
    if operation == _SIGMOID:
        slope = result * (1.0 - result)
    elif operation == _TANH:
        slope = 1.0 - result * result
    elif operation == _SOFTSIGN:
        slope = (1.0 - absolute(result)) * (1.0 - absolute(result))
    elif operation == _ABS:
        slope = where(positive(x), splat(1.0), where(positive(result), splat(-1.0), 0.0))
    else:
        slope = where(
            positive(x), splat(1.0), other if operation == _LEAKY_RELU else other + result
        )
    return flushed(error * slope, NEGLIGIBLE), error


def forward(layer: Elementwise, parameters: Floats) -> None:
    source, other, output, operation = layer.source, layer.other, layer.output, layer.operation
    units = output.units
    for row in range(output.count[0]):
        values = shift(source.values, row * source.stride)
        others = shift(other.values, row * other.stride)
        results = shift(output.values, row * output.stride)
        for column in range(0, units, LANES):
            result = _result(operation, load(values, column), load(others, column))
            store(results, column, where(first_lanes(units - column), result, 0.0))


def backward(layer: Elementwise, parameters: Floats) -> None:
    source, other, output, operation = layer.source, layer.other, layer.output, layer.operation
    values, others, results, errors = source.values, other.values, output.values, output.errors
    step, other_step, stride, units = source.stride, other.stride, output.stride, output.units
    below, beside, learns, other_learns = source.errors, other.errors, source.learns, other.learns
    for row in range(output.count[0]):
        for column in range(0, units, LANES):
            at, other_at = row * step + column, row * other_step + column
            own, real = row * stride + column, first_lanes(units - column)
            x, y = load(values, at), load(others, other_at)
            first, second = _errors(operation, x, y, load(results, own), load(errors, own))
            if learns:
                store(below, at, load(below, at) + where(real, first, 0.0))
            if other_learns:
                store(beside, other_at, load(beside, other_at) + where(real, second, 0.0))
