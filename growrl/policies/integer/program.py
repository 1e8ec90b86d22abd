"""A policy as integer steps, with the scales of what goes in and what comes out.

- Weights are int8, activations have 16 bits and sums 32. A small last layer has 12-bit weights,
  since actions' values differ by little. Smooth functions such as tanh are tables of 130 entries.
- To calibrate, the policy plays 20,000 frames of validation episodes; `growrl.export` also takes
  `states=`. On up to 4,096 of those, each layer is refitted as it is rounded, to make up for its
  own rounding and that of the layers before it (GPTQ, arXiv:2210.17323).
- An activation saturates at four or more times the largest that calibration met. Interval
  arithmetic bounds every number for any observation, and the header's comment gives that bound.
- `where`, embeddings and functions that a table cannot follow are refused by name. So is a policy
  whose outputs would change by a tenth of their spread, or its choice in a quarter of the states.
- Observations of booleans or integers stay as they are. A real one becomes `int16_t`, and element
  `i` is the real number times 2 to the power of entry `i` of `NAME_OBSERVATION_FRACTION_BITS`. A
  box's action is scaled likewise, by `NAME_ACTION_FRACTION_BITS`, and values by
  `NAME_VALUE_FRACTION_BITS`.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from growrl.errors import GrowrlError
from growrl.format.actions import Actions
from growrl.format.encoding import Array
from growrl.format.model import Model
from growrl.format.signature import Signature
from growrl.format.spaces import Spaces
from growrl.policies.c.fusion import needed
from growrl.policies.c.steps import WIDEST_INPUT, Buffer, Step, View
from growrl.policies.integer.codes import INT16, Codes, NoIntegerFormError
from growrl.policies.integer.fixed_point import HEADROOM, Fixed
from growrl.policies.integer.quantiser import Quantiser
from growrl.policies.integer.reference import execute
from growrl.runtime.program import Program

# Calibration holds each step's numbers for all its states at once.
_MOST_STATES, _MOST_NUMBERS, _FEWEST_STATES = 4096, 2**24, 32
_LEVELS_IN_A_DEVIATION = 512
_TOLERANCE = 0.1  # of the outputs' standard deviation
_CHECKED_STATES, _FEWEST_EQUAL_CHOICES = 256, 0.75


class IntegerProgram:
    """The numpy reference of an integer header. It gives the same integers, bit for bit.

    Attributes:
        observation_bits: For a real observation, each element stands for `code / 2 ** bits`.
            None for an observation of integers, which is taken as it is.
        output_bits: The same for each of the network's outputs.
        bound: The largest magnitude that any number can reach, for any observation.
        states: How many states it was calibrated on.
    """

    def __init__(
        self, steps: Sequence[Step], model: Model, spaces: Spaces, element: Any, states: list[Array]
    ) -> None:
        if any(node.op == "embedding" for node in model.graph.nodes):
            raise NoIntegerFormError("there is no integer form of its operation 'embedding'")
        signature, rows = model.signature, flat_rows(model.signature, states)
        _require_finite(rows)
        self._boolean = all(part.dtype == "bool" for part in signature.inputs)
        self.observation_bits = (
            _fraction_bits(signature, spaces, rows) if element.kind == "f" else None
        )
        self.element = element if self.observation_bits is None else np.dtype(np.int16)
        widest = max(v.cells.size for step in steps for v in (step.target, *step.sources))
        self.states = min(len(rows), _MOST_STATES, max(_MOST_NUMBERS // widest, _FEWEST_STATES))
        chosen = np.linspace(0, len(rows) - 1, self.states).astype(int)
        self._observation = Buffer(rows.shape[1], "observation", self._boolean, self.element.name)
        quantiser = Quantiser(steps, self._fixed(rows[chosen]), spaces.actions)
        self.steps = needed(quantiser.numbers.steps, set())
        self.output_bits, self.bound = quantiser.output_bits, quantiser.numbers.bound

        some = chosen[:: 1 + self.states // _CHECKED_STATES]
        exact = Program(*model)([x.astype(np.float32) for x in signature.rows(states, some)])[0]
        values = self(self.encode(rows[some]))[:, : exact[0].size] * 2.0 ** -self.output_bits[0]
        _require_near(values, exact.reshape(values.shape), spaces.actions)

    def encode(self, rows: Array) -> Array:
        """Flat observations as the header takes them. Real ones are rounded, and saturate."""
        if self.observation_bits is None:
            return rows.astype(self.element)
        _require_finite(rows)
        scaled = np.ldexp(rows.astype(np.float32), self.observation_bits, dtype=np.float64)
        scaled = scaled.clip(-INT16, INT16).astype(np.float32)
        return np.asarray(scaled + np.copysign(np.float32(0.5), scaled), np.int16)

    def __call__(self, rows: Array) -> Array:
        """What `NAME_outputs` writes, for each row of `NAME_observation_t`."""
        held = {self._observation: self._loaded(rows).astype(np.int64)}
        for step in self.steps:
            execute(step, held)
        return held[self.steps[-1].target.buffer].astype(np.int32)

    def _loaded(self, rows: Array) -> Array:
        loaded = (
            rows != 0 if self._boolean else rows.astype(np.int64).clip(-WIDEST_INPUT, WIDEST_INPUT)
        )
        return np.asarray(loaded, np.int32)

    def _fixed(self, rows: Array) -> Fixed:
        seen, limits = self._loaded(self.encode(rows)), np.iinfo(self.element)
        low, high = self._loaded(np.outer([limits.min, limits.max], np.ones(rows.shape[1], int)))
        # The kernels start from each buffer's contents for an empty board.
        seen = np.pad(seen, [(int(self._boolean), 0), (0, 0)])
        view = View(self._observation, np.arange(rows.shape[1]))
        codes = Codes(view, low.astype(np.int64), high.astype(np.int64), seen)
        return Fixed.of(codes, 1.0 if self.observation_bits is None else 0.5**self.observation_bits)


def flat_rows(signature: Signature, parts: Sequence[Array]) -> Array:
    """A batch of observations, each with its parts one after another as in C."""
    pairs = zip(parts, signature.inputs, strict=True)
    batches = [np.moveaxis(array, part.batch_axis, 0) for array, part in pairs]
    return np.concatenate([batch.reshape(len(batch), -1) for batch in batches], 1)


def _require_near(values: Array, exact: Array, actions: Actions) -> None:
    """Small errors are not enough for a choice: one huge value could hide all the others' gaps."""
    error = np.sqrt(np.mean((values - exact) ** 2))
    is_near = error <= _TOLERANCE * exact.std() + 0.01 * abs(exact).mean()
    if is_near and actions.counts:
        is_near = np.mean(actions.cost(exact, values) == 0) >= _FEWEST_EQUAL_CHOICES
    if not is_near:
        raise NoIntegerFormError("8-bit weights and 16-bit activations would change it too much")


def _require_finite(rows: Array) -> None:
    if not np.isfinite(rows).all():
        raise GrowrlError(
            "An observation holds NaN or infinity, for which there is no integer. Check the "
            "environment, or leave that state out."
        )


def _fraction_bits(signature: Signature, spaces: Spaces, rows: Array) -> Array:
    """A scale for each element of a vector, one for a whole image, and 1 for a discrete part.

    Elements get about equally many levels in a standard deviation, so that a layer's weights for
    them are of one size, and there is room for values far beyond those that were met.
    """
    ends, found = np.cumsum([math.prod(part.shape) for part in signature.inputs]), []
    for at, (part, x) in enumerate(
        zip(signature.inputs, np.split(rows, ends[:-1], 1), strict=True)
    ):
        axis = 0 if len(part.shape) < 2 else None
        largest = np.where(x.any(axis), abs(x).max(axis), 1)
        finest = np.minimum(INT16 / HEADROOM / largest, _LEVELS_IN_A_DEVIATION / x.std(axis))
        is_discrete = bool(spaces.categories and spaces.categories[at])
        if is_discrete and abs(np.array(spaces.categories[at])).sum(1).max() > INT16:
            raise NoIntegerFormError("a discrete part of its observation does not fit in 16 bits")
        bits = 0 if is_discrete else np.floor(np.log2(finest)).clip(-100, 100)
        found.append(np.broadcast_to(bits, x.shape[1]))
    return np.concatenate(found).astype(np.int32)
