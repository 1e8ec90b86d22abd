"""Drawing n-step transitions from the replay ring. Both learners sample through this function."""

from typing import Any

import numpy as np
from numba.core import config
from numpy.typing import NDArray

from growrl.kernels.compiler import Function, entry, inlined

# What a slot holds besides its observation.
OPEN = 0  # nothing: it is the newest observation, or the last of a truncated episode
STEP = 1  # an action and a reward; the next slot holds what followed
TERMINAL = 2  # an action and a reward that ended the episode


def _hashing(function: Function) -> Function:
    """With NUMBA_DISABLE_JIT it runs as Python, and numpy would warn of the intended overflow."""
    return np.errstate(over="ignore")(function) if vars(config)["DISABLE_JIT"] else entry(function)


@inlined
def _mix(value: np.uint64) -> np.uint64:
    """The SplitMix64 output function (Steele, Lea and Flood 2014)."""
    value = (value ^ (value >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    value = (value ^ (value >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return value ^ (value >> np.uint64(31))


@inlined
def _random(seed: int, counter: int, index: int) -> np.uint64:
    """Number `index` of the sequence that `seed` and `counter` fix."""
    start = _mix(_mix(np.uint64(seed)) + np.uint64(counter))
    return _mix(start + np.uint64(index + 1) * np.uint64(0x9E3779B97F4A7C15))


@entry
def follow(
    flags: NDArray[np.uint8],
    actions: NDArray[np.int16],
    rewards: NDArray[np.float32],
    n_step: int,
    gamma: float,
    starts: NDArray[np.int64],
) -> tuple[NDArray[Any], ...]:
    """Walk up to `n_step` steps from each of `starts`, for the other fields of `Transitions`.

    The target of row i is `returns[i] + discounts[i] * value(slot ends[i])`. After a terminal step
    the discount is zero and `ends[i]` is the start itself. A walk stops early at an open slot.
    """
    # Numba takes the rows of one array for strided, and would compile their readers a second time.
    ends, taken = np.empty_like(starts), np.empty_like(starts)
    weights = np.ones(len(starts), np.float32)
    returns, discounts = np.empty_like(weights), np.empty_like(weights)
    for row in range(len(starts)):
        slot, total, discount = starts[row], 0.0, 1.0
        for _ in range(n_step):
            total += discount * float(rewards[slot])
            if flags[slot] == TERMINAL:
                slot, discount = starts[row], 0.0
                break
            discount *= gamma
            slot = slot + 1 if slot + 1 < len(flags) else 0
            if flags[slot] == OPEN:
                break
        ends[row], taken[row] = slot, actions[starts[row]]
        returns[row], discounts[row] = total, discount
    return ends, taken, returns, discounts, weights


@_hashing
def draw(
    flags: NDArray[np.uint8], filled: int, seed: int, counter: int, size: int
) -> NDArray[np.int64]:
    """`size` uniform draws from the first `filled` slots that are not open.

    The result depends on `seed` and `counter` alone, so there is no generator to checkpoint. At
    least one such slot must exist.
    """
    starts, row, index = np.empty(size, np.int64), 0, 0
    while row < size:
        slot = np.int64(_random(seed, counter, index) % np.uint64(filled))
        index += 1
        if flags[slot] != OPEN:
            starts[row] = slot
            row += 1
    return starts


@_hashing
def fractions(seed: int, counter: int, size: int) -> NDArray[np.float64]:
    """`size` uniform numbers from 0 up to 1, which depend on `seed` and `counter` alone."""
    numbers = np.empty(size)
    for row in range(size):
        numbers[row] = (_random(seed, counter, row) >> np.uint64(11)) / 2**53
    return numbers
