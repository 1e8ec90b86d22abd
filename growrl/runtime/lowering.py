"""Rewrites a graph in fewer operations, so that numpy and ONNX need not each know the rest.

Afterwards there is no `linear`, dendrite, norm or softmax, and a `conv`'s weight is a value.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from growrl.format.checks import Shape
from growrl.format.encoding import Array
from growrl.format.graph import Graph, Node
from growrl.format.shapes import infer_shapes
from growrl.format.signature import Signature


class Lowered:
    """The rewritten `graph`, and in `tensors` those that it reads, as float32."""

    def __init__(self, graph: Graph, signature: Signature, tensors: Mapping[str, Array]) -> None:
        self.signature = signature
        self._given = {name: np.asarray(array, np.float32) for name, array in tensors.items()}
        self.tensors = dict(self._given)
        self._nodes: list[Node] = []
        shapes = infer_shapes(graph, signature, {n: t.shape for n, t in tensors.items()}, 1)
        values = list(range(len(signature.inputs)))
        for node in graph.nodes:
            values.append(self._lower(node, [values[n] for n in node.inputs], shapes[len(values)]))
        outputs = tuple(values[output] for output in graph.outputs)
        self.graph = replace(graph, nodes=tuple(self._nodes), outputs=outputs)

    def shapes(self, batch: int) -> list[Shape]:
        """The shape of each value. The limit on activations applies to the graph as stored."""
        stored = {name: tensor.shape for name, tensor in self.tensors.items()}
        return infer_shapes(self.graph, self.signature, stored, batch, limit=math.inf)

    def _lower(self, node: Node, inputs: list[int], shape: Shape) -> int:
        if node.op == "tensor":
            return self._constant(self._given[node.attributes["name"]])
        if node.op == "number":
            return self._constant(np.array(node.attributes["value"]))
        if node.op.endswith("_norm"):
            return self._norm(node, inputs[0], shape)
        if node.op.endswith("softmax"):
            return self._softmax(inputs[0], [node.attributes["axis"]], node.op == "log_softmax")
        if node.op in ("linear", "conv") and "layer" in node.attributes:
            return self._layer(node, inputs[0], shape)
        return self._emit(node.op, *inputs, **node.attributes)

    def _emit(self, op: str, *inputs: int | Array, **attributes: Any) -> int:
        sources = tuple(x if isinstance(x, int) else self._constant(x) for x in inputs)
        self._nodes.append(Node(op, sources, attributes))
        return len(self.signature.inputs) + len(self._nodes) - 1

    def _constant(self, array: Array) -> int:
        name = f"constant{len(self._nodes)}"
        self.tensors[name] = array.astype(np.float32, copy=False)
        return self._emit("tensor", name=name)

    def _layer(self, node: Node, x: int, shape: Shape) -> int:
        """One wide product for a layer and its dendrites, then the dendrites' sum."""
        emit, given = self._emit, {k: v for k, v in node.attributes.items() if k != "layer"}
        activations = given.pop("dendrites", [])
        stages, axis = 1 + len(activations), 1 if node.op == "conv" else len(shape) - 1
        units, per_unit = shape[axis], (-1, *[1] * (len(shape) - axis - 1))

        def joined(key: str) -> Array:
            names = (key, f"dendrites.{key}")[:stages]
            return np.concatenate([node.tensor(self._given, name) for name in names])

        if activations and given.get("groups", 1) > 1:
            x, given["groups"] = emit("concat", *[x] * stages, axis=1), given["groups"] * stages
        if node.op == "conv":
            wide = emit("conv", x, joined("weight"), **given)
        else:
            wide = emit("matmul", x, joined("weight").T)
        if node.tensor(self._given, "bias") is not None:
            wide = emit("add", wide, joined("bias").reshape(per_unit))
        if not activations:
            return wide
        total, *drives = (
            emit("slice", wide, axis=axis, start=k * units, stop=(k + 1) * units, step=1)
            for k in range(stages)
        )
        signals: list[int] = []
        gates = node.tensor(self._given, "dendrites.gate").reshape(stages - 1, *per_unit)
        links = node.tensor(self._given, "dendrites.links")
        for k, (drive, activation) in enumerate(zip(drives, activations, strict=True)):
            for j, signal in enumerate(signals):
                link = links[math.comb(k, 2) + j].reshape(per_unit)
                drive = emit("add", drive, emit("mul", signal, link))
            signals.append(emit(activation, drive))
            total = emit("add", total, emit("mul", signals[-1], gates[k]))
        return total

    def _norm(self, node: Node, x: int, shape: Shape) -> int:
        emit, given, eps = self._emit, node.attributes, node.attributes["eps"]
        per_unit = shape[-given["rank"] :] if "rank" in given else (-1, *[1] * (len(shape) - 2))
        scale, shift = (node.tensor(self._given, key) for key in ("weight", "bias"))
        if node.op == "batch_norm":
            x = emit("sub", x, node.tensor(self._given, "running_mean").reshape(per_unit))
            spread = np.sqrt(node.tensor(self._given, "running_var") + eps)
            scale = (1 if scale is None else scale) / spread
        elif node.op == "group_norm":
            rows = emit("reshape", x, shape=[-1, math.prod(shape[1:]) // given["groups"]])
            x = emit("reshape", self._standardise(rows, [1], eps), shape=[-1, *shape[1:]])
        else:
            x = self._standardise(x, [*range(len(shape) - given["rank"], len(shape))], eps)
        x = x if scale is None else emit("mul", x, scale.reshape(per_unit))
        return x if shift is None else emit("add", x, shift.reshape(per_unit))

    def _standardise(self, x: int, axes: list[int], eps: float) -> int:
        emit = self._emit
        centred = emit("sub", x, emit("mean", x, axes=axes, keep=True))
        variance = emit("mean", emit("mul", centred, centred), axes=axes, keep=True)
        return emit("div", centred, emit("sqrt", emit("add", variance, np.array(eps))))

    def _softmax(self, x: int, axes: list[int], logarithm: bool) -> int:
        emit = self._emit
        shifted = emit("sub", x, emit("max", x, axes=axes, keep=True))
        total = emit("sum", powers := emit("exp", shifted), axes=axes, keep=True)
        return emit("sub", shifted, emit("log", total)) if logarithm else emit("div", powers, total)
