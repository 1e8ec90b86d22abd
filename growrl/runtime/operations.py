"""Each operation of a lowered graph as a numpy function, with what it can prepare done once."""

import math
from collections.abc import Mapping
from operator import itemgetter, methodcaller
from typing import Any

import numpy as np

from growrl.format.checks import Shape
from growrl.format.encoding import Array
from growrl.format.graph import Node
from growrl.runtime.layers import Function, conv, embedding, pool

# Arrays, because numpy converts a Python number anew on every call.
_ZERO, _HALF, _ONE = (np.array(number, np.float32) for number in (0, 0.5, 1))
# Abramowitz and Stegun 7.1.26, within 1.5e-7 of erf, which numpy lacks.
_ERF_P = 0.3275911
_ERF_POLYNOMIAL = (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592, 0.0)


def _sigmoid(x: Array) -> Any:
    """In a form that cannot overflow."""
    return np.tanh(x * _HALF) * _HALF + _HALF


def _gelu(x: Array) -> Any:
    distance = np.abs(x, dtype=np.float64) * 0.5**0.5
    tail = np.polyval(_ERF_POLYNOMIAL, 1 / (1 + _ERF_P * distance)) * np.exp(-(distance**2)) / 2
    return (x * np.where(x > 0, 1 - tail, tail)).astype(np.float32)


_PLAIN: dict[str, Function] = {
    **{op: getattr(np, op) for op in ("exp", "log", "sqrt", "abs", "trunc", "sin", "cos")},
    **{op: getattr(np, op) for op in ("add", "pow", "maximum", "minimum", "where")},
    "neg": np.negative,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "relu": lambda x: np.maximum(x, _ZERO),
    "sigmoid": _sigmoid,
    "tanh": np.tanh,
    "softsign": lambda x: x / (np.abs(x) + _ONE),
    "silu": lambda x: x * _sigmoid(x),
    "gelu": _gelu,
    "softplus": lambda x: np.logaddexp(x, _ZERO),
    "greater": lambda x, y: np.greater(x, y).astype(np.float32),
    "equal": lambda x, y: np.equal(x, y).astype(np.float32),
}


def prepare(node: Node, inputs: list[Shape], tensors: Mapping[str, Array]) -> Function:
    """The function from the node's float32 inputs to its result. It changes no input."""
    given = node.attributes
    axis = given.get("axis", 0)
    match node.op:
        case "tensor":
            return lambda: tensors[given["name"]]
        case "leaky_relu":
            return lambda x: np.where(x > 0, x, x * given["slope"])
        case "elu":
            return lambda x: np.where(x > 0, x, np.expm1(np.minimum(x, _ZERO)) * given["alpha"])
        case "mean" | "sum" | "max":
            return methodcaller(node.op, axis=tuple(given["axes"]), keepdims=given["keep"])
        case "permute":
            return methodcaller("transpose", given["axes"])
        case "flatten":
            first, after = given["first"], given["last"] + 1
            return lambda x: x.reshape(
                *x.shape[:first], math.prod(x.shape[first:after]), *x.shape[after:]
            )
        case "unsqueeze":
            return itemgetter((*[slice(None)] * axis, None))
        case "reshape":
            return methodcaller("reshape", given["shape"])
        case "expand":
            ones = np.ones([abs(size) for size in given["shape"]], np.float32)
            return lambda x: x * ones
        case "slice":
            part = slice(given["start"], given.get("stop"), given["step"])
            return itemgetter((*[slice(None)] * axis, part))
        case "take":
            return lambda x, at: x.take(at.astype(np.intp) % x.shape[axis], axis)
        case "concat":
            return lambda *parts: np.concatenate(parts, axis)
        case "pad":
            widths = list(zip(given["before"], given["after"], strict=True))
            return lambda x: np.pad(x, widths, constant_values=given["value"])
        case "matmul":
            return np.dot if len(inputs[0]) == len(inputs[1]) == 2 else np.matmul
        case "conv":
            return conv(node, inputs)
        case "max_pool" | "avg_pool":
            return pool(node, inputs)
        case "embedding":
            return embedding(node.tensor(tensors, "weight"))
    return _PLAIN[node.op]
