"""The graph: a closed set of operations in the order that they run.

Values are numbered: the inputs first, then the result of each node. A node is `[operation, [input
values], {attributes}]`, and the attributes may be absent. All values are float32: inputs are
converted, and a comparison gives 0 or 1. Axes count from 0 and include the batch axis. Operations
broadcast as in numpy, and otherwise mean what they do in torch. In `reshape` -1 is inferred, and in
`expand` it is kept. An average pool counts its padding, `rank` is a number of trailing axes, and
`take` selects along an axis by the positions in its second input.

A node with a `layer` reads `<layer>.weight` and, where they exist, `.bias`, `.running_mean`,
`.running_var` and the dendrites' tensors. `dendrites` lists their activations, and the node
computes

```
d_k = activation_k(D_k(x) + sum_{j<k} links_kj * d_j)        y = layer(x) + sum_k gate_k * d_k
```
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from growrl.format import checks
from growrl.format.checks import Check, require
from growrl.format.signature import Structure, check_structure

DENDRITE_ACTIVATIONS = ("sigmoid", "tanh", "relu", "softsign")
UNARY = (
    *("relu", "sigmoid", "tanh", "silu", "gelu", "softplus"),
    *("exp", "log", "sqrt", "abs", "neg", "trunc", "sin", "cos"),
)
BINARY = ("add", "sub", "mul", "div", "pow", "maximum", "minimum", "greater", "equal")
REDUCTIONS = ("mean", "sum", "max")
PADDING_MODES = {"reflect": "reflect", "replicate": "edge", "circular": "wrap"}
"""Torch's name for each way to pad other than with zeros, and numpy's and ONNX's name for it."""


def _positive(value: object, what: str) -> None:
    require(checks.number(value, what) > 0, f"{what} is not positive")


class _Schema(NamedTuple):
    inputs: range
    required: dict[str, Check]
    optional: dict[str, Check]


def _takes(inputs: int | range, optional: dict[str, Check] | None = None, **rest: Check) -> _Schema:
    counts = range(inputs, inputs + 1) if isinstance(inputs, int) else inputs
    return _Schema(counts, rest, optional or {})


_index, _count, _text, _flag = checks.integer, checks.count, checks.text, checks.flag
_indices, _counts = checks.integers, partial(checks.integers, least=1)
_sizes = partial(checks.integers, least=-1)
_LAYER: dict[str, Check] = {"layer": _text}
_DENDRITES: dict[str, Check] = {"dendrites": checks.each(checks.one_of(*DENDRITE_ACTIVATIONS))}
_GEOMETRY: dict[str, Check] = {
    "stride": _counts,
    "padding": _indices,
    "dilation": _counts,
    "groups": _count,
    "padding_mode": checks.one_of(*PADDING_MODES),
}

SCHEMAS: dict[str, _Schema] = {
    **dict.fromkeys(UNARY, _takes(1)),
    **dict.fromkeys(BINARY, _takes(2)),
    **dict.fromkeys(REDUCTIONS, _takes(1, axes=_indices, keep=_flag)),
    **dict.fromkeys(("softmax", "log_softmax"), _takes(1, axis=_index)),
    **dict.fromkeys(
        ("max_pool", "avg_pool"), _takes(1, kernel=_counts, stride=_counts, padding=_indices)
    ),
    "tensor": _takes(0, name=_text),
    "number": _takes(0, value=checks.number),
    "linear": _takes(1, _DENDRITES, layer=_text),
    # Without a layer, the weight is a second input.
    "conv": _takes(range(1, 3), _LAYER | _DENDRITES | _GEOMETRY),
    "embedding": _takes(1, layer=_text),
    "batch_norm": _takes(1, layer=_text, eps=_positive),
    "layer_norm": _takes(1, _LAYER, rank=_count, eps=_positive),
    "group_norm": _takes(1, _LAYER, groups=_count, eps=_positive),
    "leaky_relu": _takes(1, slope=checks.number),
    "elu": _takes(1, alpha=checks.number),
    "where": _takes(3),
    "matmul": _takes(2),
    "permute": _takes(1, axes=_indices),
    "flatten": _takes(1, first=_index, last=_index),
    "unsqueeze": _takes(1, axis=_index),
    "reshape": _takes(1, shape=_sizes),
    "expand": _takes(1, shape=_sizes),
    "slice": _takes(1, {"stop": _count}, axis=_index, start=_index, step=_count),
    "take": _takes(2, axis=_index),
    "concat": _takes(range(1, checks.MAX_NODES), axis=_index),
    "pad": _takes(1, before=_indices, after=_indices, value=checks.number),
}


class Node(NamedTuple):
    op: str
    inputs: tuple[int, ...]
    attributes: dict[str, Any]

    def tensor(self, tensors: Mapping[str, Any], key: str) -> Any:
        """The entry for this tensor of the node's layer, or None if there is none."""
        layer = self.attributes.get("layer")
        return None if layer is None else tensors.get(member(layer, key))


class Geometry(NamedTuple):
    """How a window slides over the axes after batch and channel."""

    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]

    @classmethod
    def of(cls, node: Node, kernel: tuple[int, ...] = ()) -> Self:
        kernel = tuple(node.attributes.get("kernel", kernel))
        defaults = {"stride": 1, "padding": 0, "dilation": 1}
        given = (node.attributes.get(name, [n] * len(kernel)) for name, n in defaults.items())
        return cls(kernel, *map(tuple, given))

    def positions(self, sizes: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(
            (size + 2 * padding - dilation * (kernel - 1) - 1) // stride + 1
            for size, kernel, stride, padding, dilation in zip(sizes, *self, strict=True)
        )

    def windows(self, padded: NDArray[Any]) -> NDArray[Any]:
        """A view from (..., *sizes) to (..., *positions, *kernel)."""
        spans = [d * (k - 1) + 1 for k, d in zip(self.kernel, self.dilation, strict=True)]
        windows = sliding_window_view(padded, spans, tuple(range(-len(spans), 0)))
        steps: Any = (..., *(slice(None, None, n) for n in (*self.stride, *self.dilation)))
        return np.asarray(windows[steps])


def member(layer: str, name: str) -> str:
    """The full name of a layer's tensor. The network itself is the layer with no name."""
    return f"{layer}.{name}" if layer else name


@dataclass(frozen=True)
class Graph:
    nodes: tuple[Node, ...]
    outputs: tuple[int, ...]
    structure: Structure = 0

    def to_json(self) -> dict[str, Any]:
        nodes = [[op, list(inputs), *([rest] if rest else [])] for op, inputs, rest in self.nodes]
        return {"nodes": nodes, "outputs": list(self.outputs), "structure": self.structure}

    @classmethod
    def from_json(cls, data: object, inputs: int) -> Self:
        fields = {"nodes": checks.of_type(list), "outputs": checks.each(_index)}
        table = checks.table(data, "the graph", fields | {"structure": checks.anything})
        items, outputs = table["nodes"], table["outputs"]
        require(
            len(items) <= checks.MAX_NODES,
            f"its graph is over the limit of {checks.MAX_NODES:,} operations",
        )
        nodes = tuple(_node(item, inputs + at) for at, item in enumerate(items))
        require(all(n < inputs + len(nodes) for n in outputs), "an output of the graph is missing")
        check_structure(table["structure"], len(outputs), "the structure of the outputs")
        return cls(nodes, outputs, table["structure"])


def _node(data: object, values: int) -> Node:
    item = checks.typed(data, list, "an operation")
    columns = _text, checks.of_type(list), checks.of_type(dict)
    op, sources, attributes = checks.row([*item, {}][: max(3, len(item))], "an operation", *columns)
    require(op in SCHEMAS, f"its graph has the unknown operation {op[:40]!r}")
    inputs = tuple(checks.integer(source, f"an input of {op}", 0, values - 1) for source in sources)
    require(len(inputs) in SCHEMAS[op].inputs, f"{op} has {len(inputs)} inputs")
    checks.table(attributes, op, SCHEMAS[op].required, SCHEMAS[op].optional)
    return Node(op, inputs, attributes)
