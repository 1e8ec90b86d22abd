"""Each operation of the graph as a numpy function, with what it can prepare done once."""

import math
from collections.abc import Callable, Mapping
from operator import itemgetter, methodcaller
from typing import Any

import numpy as np

from growrl.format.checks import Shape
from growrl.format.encoding import Array
from growrl.format.graph import Node
from growrl.runtime import layers
from growrl.runtime.activations import ACTIVATIONS, ZERO

Function = Callable[..., Any]

_PLAIN: dict[str, Function] = {
    **ACTIVATIONS,
    "exp": np.exp,
    "log": np.log,
    "sqrt": np.sqrt,
    "abs": np.abs,
    "neg": np.negative,
    "trunc": np.trunc,
    "sin": np.sin,
    "cos": np.cos,
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "pow": np.power,
    "maximum": np.maximum,
    "minimum": np.minimum,
    "matmul": np.matmul,
    "greater": lambda x, y: np.greater(x, y).astype(np.float32),
    "equal": lambda x, y: np.equal(x, y).astype(np.float32),
    "where": np.where,
}


def prepare(node: Node, inputs: list[Shape], tensors: Mapping[str, Array]) -> Function:
    """The function from the node's float32 inputs to its result. It changes no input."""
    given = node.attributes
    axis = given.get("axis", 0)
    match node.op:
        case "tensor":
            return lambda: tensors[given["name"]].astype(np.float32, copy=False)
        case "number":
            return lambda: np.array(given["value"], np.float32)
        case "leaky_relu":
            return lambda x: np.where(x > 0, x, x * given["slope"])
        case "elu":
            return lambda x: np.where(x > 0, x, np.expm1(np.minimum(x, ZERO)) * given["alpha"])
        case "mean" | "sum" | "max":
            return methodcaller(node.op, axis=tuple(given["axes"]), keepdims=given["keep"])
        case "softmax":
            return lambda x: np.exp(_log_softmax(x, axis))
        case "log_softmax":
            return lambda x: _log_softmax(x, axis)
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
        case "concat":
            return lambda *parts: np.concatenate(parts, axis)
        case "pad":
            widths = list(zip(given["before"], given["after"], strict=True))
            return lambda x: np.pad(x, widths, constant_values=given["value"])
    if node.op in _PLAIN:
        return _PLAIN[node.op]
    return layers.BUILDERS[node.op](node, inputs, tensors)


def _log_softmax(x: Array, axis: int) -> Any:
    shifted = x - x.max(axis, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))
