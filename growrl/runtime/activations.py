"""Activation functions on float32 arrays, in forms that cannot overflow."""

from collections.abc import Callable
from typing import Any

import numpy as np

from growrl.format.encoding import Array

# Arrays, because numpy converts a Python number anew on every call.
ZERO, _HALF, _ONE = (np.array(number, np.float32) for number in (0, 0.5, 1))
# Abramowitz and Stegun 7.1.26, within 1.5e-7 of erf, which numpy lacks.
_ERF_P = 0.3275911
_ERF_POLYNOMIAL = (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592, 0.0)


def _sigmoid(x: Array) -> Any:
    return np.tanh(x * _HALF) * _HALF + _HALF


def _gelu(x: Array) -> Any:
    distance = np.abs(x, dtype=np.float64) * 0.5**0.5
    tail = np.polyval(_ERF_POLYNOMIAL, 1 / (1 + _ERF_P * distance)) * np.exp(-(distance**2)) / 2
    return (x * np.where(x > 0, 1 - tail, tail)).astype(np.float32)


ACTIVATIONS: dict[str, Callable[[Array], Any]] = {
    "relu": lambda x: np.maximum(x, ZERO),
    "sigmoid": _sigmoid,
    "tanh": np.tanh,
    "softsign": lambda x: x / (np.abs(x) + _ONE),
    "silu": lambda x: x * _sigmoid(x),
    "gelu": _gelu,
    "softplus": lambda x: np.logaddexp(x, ZERO),
}
