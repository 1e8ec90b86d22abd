"""Allocating the records of `growrl.kernels.layout` for a network's shape."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import nn

from growrl.kernels.layout import ACTIVATIONS, KERNEL, QUAD, Layer, Network, Patches, Rows
from growrl.kernels.structs import aligned
from growrl.kernels.vectors import BLOCK, CHUNK, LANES, WORD
from growrl.surgery.analysis.layers import dendrites_of

_NARROW = 8  # outputs


def padded(count: int, unit: int = LANES) -> int:
    return -(-count // unit) * unit


def packed_bits(flags: NDArray[np.bool_]) -> NDArray[np.uint8]:
    """`flags` as a bit set of whole words."""
    bits = aligned(padded(flags.size, WORD) // 8, np.uint8)
    bits[: -(-flags.size // 8)] = np.packbits(flags, axis=None, bitorder="little")
    return bits


def matrix_rows(layer: Layer) -> int:
    return layer.positions * layer.inputs + 1 + layer.dendrites


def input_order(module: nn.Module, layer: Layer, shape: tuple[int, ...]) -> NDArray[np.int64]:
    """For each weight row of the layer's matrix, its column in the flattened torch weight."""
    columns = np.arange(layer.positions * layer.inputs)
    if layer.grouped:
        grid = columns.reshape(layer.inputs, shape[0] - KERNEL + 1, shape[1] - KERNEL + 1)
        return grid.transpose(2, 1, 0).ravel()
    if isinstance(module, nn.Conv2d):
        return columns.reshape(module.weight.shape[1:]).transpose(1, 2, 0).ravel()
    return columns


def lay_out(
    modules: Sequence[Any], shape: tuple[int, ...], dtype: np.dtype[Any], capacity: int
) -> Network:
    """A network with its layers and scratch space, for `capacity` samples, without parameters."""
    cells, boolean = math.prod(shape), dtype == np.bool_
    convolutional = isinstance(modules[0], nn.Conv2d)
    net = Network(
        depth=len(modules),
        actions=len(modules[-1].weight),
        capacity=capacity,
        samples=np.zeros(1, np.int64),
        chosen=np.zeros(capacity, np.int64),
        convolutional=convolutional,
        boolean=boolean,
        octets=dtype == np.uint8,
        cells=cells,
        staged=aligned(cells, np.uint8),
    )
    positions = (shape[0] - KERNEL + 1) * (shape[1] - KERNEL + 1) if convolutional else 1
    source = _first_rows(net, positions)
    layers: list[Layer] = []
    for module in modules:
        on_patches = isinstance(module, nn.Conv2d)
        grouped = source.count is not net.samples and not on_patches
        count = source.count if on_patches else net.samples
        layer = _layer(module, source, count, capacity * (positions if on_patches else 1))
        layer.offset = net.size
        layer.rectified = module is not modules[-1] and not (on_patches and layers)
        if grouped:
            _group(layer, positions)
            net.patches = _patches(net, layer, shape)
        elif layers and not layer.dendrites and (outputs := len(module.weight)) <= _NARROW:
            layer.narrow, layer.pooled = outputs, aligned((outputs, LANES))
            layer.transposed = aligned((outputs, source.stride))
        net.size += matrix_rows(layer) * layer.width
        layers.append(layer)
        source = layer.output
    net.layers = layers
    return net


def _bit_sets(rows: int, bits: int) -> dict[str, Any]:
    words = padded(bits, WORD) // WORD
    return {"bits": aligned((rows, words), np.int64), "words": words}


def _first_rows(net: Network, positions: int) -> Rows:
    """The first layer's source. Also says where in it, or before it, observations go."""
    rows = Rows(count=net.samples, **_bit_sets(net.capacity, net.cells))
    if net.boolean:
        rows.values = np.ones(max(net.cells, 2 * WORD), np.float32)
        inputs = rows.bits
    else:
        rows.stride = padded(net.cells)
        inputs = rows.values = aligned((net.capacity, rows.stride))
    net.inputs, net.input_bytes = inputs.view(np.uint8), inputs.strides[0]
    if net.convolutional:
        patches = _bit_sets(net.capacity * positions, 2 * WORD)
        return Rows(count=np.zeros(1, np.int64), values=rows.values, **patches)
    return rows


def _layer(module: Any, source: Rows, count: Any, capacity: int) -> Layer:
    outputs, dendrites = len(module.weight), dendrites_of(module)
    lanes = padded(outputs)
    width = lanes * (1 + len(dendrites))
    output = Rows(
        count=count,
        values=aligned((capacity, width)),
        errors=aligned((capacity, width)),
        stride=width,
        **_bit_sets(capacity, outputs),
    )
    return Layer(
        source=source,
        output=output,
        inputs=module.weight.numel() // outputs,
        positions=1,
        lanes=lanes,
        width=width,
        dendrites=len(dendrites),
        activations=np.array([ACTIVATIONS.index(d.activation) for d in dendrites], np.int64),
        real=packed_bits(np.ones(outputs, np.bool_)).view(np.int64),
        capacity=capacity,
        groups=count,
        picks=np.arange(capacity, dtype=np.int32),
        gradients=aligned((max(CHUNK, len(dendrites)), width)),
        columns=aligned((padded(capacity, WORD) // WORD, CHUNK), np.int64),
    )


def _group(layer: Layer, positions: int) -> None:
    layer.grouped, layer.positions, layer.inputs = True, positions, layer.inputs // positions
    layer.capacity = padded(layer.capacity, BLOCK)
    layer.groups, layer.run_counts = aligned((2, positions), np.int64)
    layer.picks, layer.run_groups = aligned((2, positions, layer.capacity), np.int32)
    layer.runs = aligned((positions, layer.capacity), np.int64)
    layer.pooled = aligned((QUAD * layer.capacity + 1, layer.width))
    layer.members = aligned((padded(positions, QUAD), layer.capacity), np.int32)
    layer.members[positions:] = layer.pooled[:-1].size


def _patches(net: Network, grouped: Layer, shape: tuple[int, ...]) -> Patches:
    most = net.capacity * grouped.positions
    table_bits, span = (2 * most).bit_length(), padded(net.cells, 32) // 32 + 1
    return Patches(
        height=shape[0],
        width=shape[1],
        planes=shape[2],
        frames=net.inputs,
        frame_bytes=net.input_bytes,
        table=aligned(1 << table_bits, np.int32),
        table_bits=table_bits,
        places=aligned(most, np.int32),
        seen=aligned(most, np.int32),
        span=span,
        words=aligned(grouped.capacity * span, np.int32),
        lines=aligned(grouped.capacity * shape[0], np.int32),
        grouped=grouped,
    )
