"""Layers in numpy. For one observation the time goes into calls, so each makes as few as it can."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from growrl.errors import GrowrlError
from growrl.format.checks import Shape
from growrl.format.encoding import Array
from growrl.format.graph import PADDING_MODES, Geometry, Node

Tensors = Mapping[str, Array]
Function = Callable[..., Any]

# A large batch is convolved in slices, so that its patches never hold more numbers than this.
_PATCH_BUDGET = 2**22


def _linear(node: Node, inputs: list[Shape], tensors: Tensors) -> Function:
    weight, bias = node.tensor(tensors, "weight").T, node.tensor(tensors, "bias")
    multiply: Function = np.dot if len(inputs[0]) == 2 else np.matmul
    if bias is not None:
        # Equal ranks let numpy skip its broadcasting machinery for a batch of one.
        bias = bias.reshape(*[1] * (len(inputs[0]) - 1), -1)

    def product(x: Array) -> Any:
        y = multiply(x, weight)
        if bias is not None:
            y += bias
        return y

    return product


def _patches(geometry: Geometry, shape: Shape, fill: float | str, *leading: int) -> Function:
    """From (batch, channels, *sizes) to (batch, *leading, positions), by one table lookup.

    `leading` is a way to factor channels x kernel taps. `fill` is a number or a padding mode.
    """
    size, rank = math.prod(shape[1:]), len(geometry.kernel)
    widths = [(0, 0), *((pad, pad) for pad in geometry.padding)]
    how: Any = {"mode": PADDING_MODES[fill]} if isinstance(fill, str) else {"constant_values": size}
    cells = np.pad(np.arange(size).reshape(shape[1:]), widths, **how)
    spans = [d * (k - 1) + 1 for k, d in zip(geometry.kernel, geometry.dilation, strict=True)]
    spatial = tuple(range(1, rank + 1))
    windows = np.lib.stride_tricks.sliding_window_view(cells, spans, spatial)
    windows = windows[:, *(slice(None, None, n) for n in (*geometry.stride, *geometry.dilation))]
    table = windows.transpose(0, *(axis + rank for axis in spatial), *spatial)
    table = np.ascontiguousarray(table).reshape(*leading, -1)
    if isinstance(fill, str) or not any(geometry.padding):
        return lambda x: x.reshape(-1, size).take(table, 1, mode="wrap")

    def padded(x: Array) -> Any:
        rows = np.full((len(x), size + 1), fill, np.float32)
        rows[:, :size] = x.reshape(-1, size)
        return rows.take(table, 1, mode="wrap")

    return padded


def _conv(node: Node, inputs: list[Shape], tensors: Tensors) -> Function:
    shape, groups = inputs[0], node.attributes.get("groups", 1)
    own = node.tensor(tensors, "weight")
    units, *taps = inputs[1] if own is None else own.shape
    geometry, fan_in = Geometry.of(node, tuple(taps[1:])), math.prod(taps)
    positions = geometry.positions(shape[2:])
    result = (-1, units, *positions)
    # Groups are an axis that the product broadcasts over.
    leading = (groups, fan_in) if groups > 1 else (fan_in,)
    blocks = (*leading[:-1], -1, fan_in)
    if all(n == 1 for n in geometry.kernel + geometry.stride) and not any(geometry.padding):
        columns = (-1, *leading, math.prod(positions))
        patches: Function = lambda x: x.reshape(columns)  # noqa: E731
    else:
        patches = _patches(geometry, shape, node.attributes.get("padding_mode", 0.0), *leading)
    if own is None:
        return lambda x, weight: np.matmul(weight.reshape(blocks), patches(x)).reshape(result)

    weight, bias = own.reshape(blocks), node.tensor(tensors, "bias")
    if bias is not None:
        bias = np.repeat(bias, math.prod(positions)).reshape(result)
    limit = max(1, _PATCH_BUDGET // (groups * fan_in * math.prod(positions)))

    def product(x: Array) -> Any:
        if len(x) > limit:
            return np.concatenate([product(x[at : at + limit]) for at in range(0, len(x), limit)])
        y = np.matmul(weight, patches(x)).reshape(result)
        if bias is not None:
            y += bias
        return y

    return product


def _pool(node: Node, inputs: list[Shape], tensors: Tensors) -> Function:
    shape, geometry = inputs[0], Geometry.of(node)
    result = (-1, shape[1], *geometry.positions(shape[2:]))
    fill, reduce = (-np.inf, np.max) if node.op == "max_pool" else (0.0, np.mean)
    patches = _patches(geometry, shape, fill, shape[1], math.prod(geometry.kernel))
    return lambda x: reduce(patches(x), 2).reshape(result)


def _embedding(node: Node, inputs: list[Shape], tensors: Tensors) -> Function:
    weight = node.tensor(tensors, "weight")

    def look_up(x: Array) -> Any:
        if not ((x >= 0) & (x < len(weight))).all():
            raise GrowrlError(
                f"An embedding of this policy takes indices from 0 to {len(weight) - 1}, and got "
                "others. Check that the policy is for this game."
            )
        return weight[x.astype(np.intp)]

    return look_up


def _layer_norm(node: Node, inputs: list[Shape], tensors: Tensors) -> Function:
    length, eps = math.prod(inputs[0][-node.attributes["rank"] :]), node.attributes["eps"]

    def normalise(x: Array) -> Any:
        rows = x.reshape(-1, length)
        centred = rows - rows.mean(1, keepdims=True)
        centred /= np.sqrt(np.square(centred).mean(1, keepdims=True) + eps)
        return centred.reshape(x.shape)

    return normalise


BUILDERS: dict[str, Callable[[Node, list[Shape], Tensors], Function]] = {
    "linear": _linear,
    "conv": _conv,
    "max_pool": _pool,
    "avg_pool": _pool,
    "embedding": _embedding,
    "layer_norm": _layer_norm,
}
