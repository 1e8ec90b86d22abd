"""What a policy takes, and how nested tuples and dicts of arrays map to flat lists."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from growrl.errors import GrowrlError
from growrl.format import checks
from growrl.format.checks import Shape, require

INPUT_DTYPES = (
    *("bool", "uint8", "int8", "int16", "int32", "int64"),
    *("float16", "bfloat16", "float32", "float64"),
)

Structure = Any
"""A position in a flat list, None for itself, or a list (for a tuple) or dict of structures."""


def take_apart(tree: Any) -> tuple[list[Any], Structure]:
    """The leaves of nested tuples, lists and dicts, and the structure that puts them back."""
    leaves: list[Any] = []

    def visit(node: Any) -> Structure:
        if isinstance(node, Mapping):
            return {key: visit(value) for key, value in node.items()}
        if isinstance(node, tuple | list):
            return [visit(item) for item in node]
        if node is None:
            return None
        leaves.append(node)
        return len(leaves) - 1

    return leaves, visit(tree)


def put_together(structure: Structure, leaves: Sequence[Any]) -> Any:
    if isinstance(structure, dict):
        return {key: put_together(value, leaves) for key, value in structure.items()}
    if isinstance(structure, list):
        return tuple(put_together(item, leaves) for item in structure)
    return None if structure is None else leaves[structure]


def leaf_names(structure: Structure, prefix: str) -> list[str]:
    """A name for each leaf, in order: `observation`, or `observation.0`, `observation.image`."""

    def visit(node: Structure, name: str) -> list[tuple[int, str]]:
        if not isinstance(node, dict | list):
            return [] if node is None else [(node, name)]
        items = node.items() if isinstance(node, dict) else enumerate(node)
        return [leaf for key, item in items for leaf in visit(item, f"{name}.{key}")]

    return [name for _, name in sorted(visit(structure, prefix))]


def check_structure(structure: Structure, count: int, what: str) -> None:
    positions = [checks.integer(leaf, what) for leaf in take_apart(structure)[0]]
    require(count and sorted(positions) == list(range(count)), f"{what} does not name each once")


class Input(NamedTuple):
    dtype: str
    shape: Shape
    """Without the batch axis."""
    batch_axis: int = 0
    """Not 0 for the state of a recurrent layer, which torch lays out as (layers, batch, units)."""

    def batched(self, size: int) -> Shape:
        return (*self.shape[: self.batch_axis], size, *self.shape[self.batch_axis :])


@dataclass(frozen=True)
class Signature:
    inputs: tuple[Input, ...]
    structure: Structure = 0
    call: str = "single"
    """Whether the network was called as `net(x)`, `net(*x)` or `net(**x)`."""

    @property
    def shapes(self) -> Any:
        """The shape of one observation; a tuple or dict of shapes if it has several parts."""
        return put_together(self.structure, [part.shape for part in self.inputs])

    def leaves(self, observation: Any) -> list[Any]:
        """The parts of `observation`, in the order of `inputs`."""
        found: list[Any] = [None] * len(self.inputs)

        def visit(structure: Structure, node: Any) -> None:
            if isinstance(structure, int):
                found[structure] = node
            elif isinstance(structure, dict):
                if not isinstance(node, Mapping) or any(key not in node for key in structure):
                    raise self.mismatch(f"a {type(node).__name__} without those keys")
                for key, value in structure.items():
                    visit(value, node[key])
            elif structure is not None:
                if not isinstance(node, tuple | list) or len(node) != len(structure):
                    raise self.mismatch(f"a {type(node).__name__} with other parts")
                for value, item in zip(structure, node, strict=True):
                    visit(value, item)

        visit(self.structure, observation)
        return found

    def check_batch(self, shapes: list[Shape]) -> None:
        """Refuse parts of these shapes unless they are one batch of observations."""
        size = next(iter(shapes[0][self.inputs[0].batch_axis :]), 0)
        if shapes != [part.batched(size) for part in self.inputs]:
            given = f"shape {put_together(self.structure, shapes)}"
            if shapes == [part.shape for part in self.inputs]:
                raise self.mismatch(given, "Add a batch axis, or call act(observation).")
            raise self.mismatch(f"a batch of {given}")

    def sample(self, size: int) -> list[NDArray[Any]]:
        """The parts of a random batch that any policy with this signature can take."""
        generator, parts = np.random.default_rng(0), []
        for part in self.inputs:
            # Sixteenths are exact in every floating type, and every embedding has the index zero.
            levels = 16 if "float" in part.dtype else 2 if part.dtype == "uint8" else 1
            values: NDArray[Any] = generator.integers(levels, size=(size, *part.shape))
            if part.dtype == "bool":  # From crowded to nearly empty, since C skips what is not set.
                values = (0.5 ** (1 + np.arange(size) % 6) > generator.random(values.shape).T).T
            values = np.moveaxis(values, 0, part.batch_axis).astype(np.float32, "C")
            parts.append(values / 16 if "float" in part.dtype else values)
        return parts

    def rows(self, parts: Sequence[NDArray[Any]], numbers: ArrayLike) -> list[NDArray[Any]]:
        """Some observations of a batch. One number gives an observation without a batch axis."""
        pairs = zip(parts, self.inputs, strict=True)
        return [array.take(np.asarray(numbers), part.batch_axis) for array, part in pairs]

    def mismatch(self, given: str, fix: str = "Check that it is for this game.") -> GrowrlError:
        return GrowrlError(
            f"This policy takes observations of shape {self.shapes}, and got {given}. {fix}"
        )

    def to_json(self) -> dict[str, Any]:
        inputs = [[part.dtype, list(part.batched(-1))] for part in self.inputs]
        return {"inputs": inputs, "structure": self.structure, "call": self.call}

    @classmethod
    def from_json(cls, data: object) -> Self:
        fields = {"inputs": checks.each(_read_input), "call": checks.text}
        table = checks.table(data, "the observation", fields | {"structure": checks.anything})
        inputs = table["inputs"]
        require(
            sum(math.prod(part.shape) for part in inputs) <= checks.MAX_ACTIVATIONS,
            f"its observation is over the limit of {checks.MAX_ACTIVATIONS:,} numbers",
        )
        check_structure(table["structure"], len(inputs), "the structure of the inputs")
        spread = {"list": "args", "dict": "kwargs"}.get(type(table["structure"]).__name__, "single")
        require(table["call"] in ("single", spread), "its way of calling does not fit its inputs")
        return cls(**table)


def _read_input(data: object, _: str) -> Input:
    sizes = partial(checks.integers, least=-1)
    dtype, shape = checks.row(data, "an input", checks.one_of(*INPUT_DTYPES), sizes)
    require(shape.count(-1) == 1 and 0 not in shape, "an input has no single batch axis")
    return Input(dtype, tuple(n for n in shape if n > 0), shape.index(-1))
