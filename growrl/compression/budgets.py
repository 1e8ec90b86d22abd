"""Limits on a student's parameters, multiply-adds and bytes."""

import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

from torch import nn

from growrl import surgery
from growrl.compression.settings import LIMITS, CompressionSettings
from growrl.errors import SettingError
from growrl.options import part_of
from growrl.policies import export
from growrl.policies.environments import spaces_of
from growrl.surgery.analysis.state import wrapping_of

Budget = Mapping[str, int]
"""The most that a student may have, by the keys of `LIMITS`."""

_BYTES_PER_PARAMETER = 4


@dataclass(frozen=True)
class Scales:
    """Measures networks. `info` is at least as long as what their files will hold."""

    info: Mapping[str, Any]
    spaces: tuple[Any, Any]
    """The environment's observations and actions, which a file describes too."""

    def measure(self, net: nn.Module, key: str) -> int:
        if key != "bytes":
            return int(getattr(surgery.size(net), key))
        wrapping_of(net).spaces = spaces_of(net, *self.spaces)
        with tempfile.TemporaryDirectory() as scratch:
            export(net, path := Path(scratch, "policy.safetensors"), info=self.info)
            return path.stat().st_size

    def fits(self, net: nn.Module, budget: Budget) -> bool:
        """The cheap measures go first, since only an export tells the bytes."""
        parameters = surgery.count_parameters(net)
        return parameters <= most_parameters(budget) and all(
            self.measure(net, key) <= budget[key] for key in ("macs", "bytes") if key in budget
        )

    def budgets(self, settings: CompressionSettings, teacher: nn.Module) -> list[Budget]:
        """The budgets of `settings` as counts. Each must ask for less than the teacher has."""
        counts = {}
        for key, given in settings.targets.items():
            whole = self.measure(teacher, key)
            counts[key] = [
                each if isinstance(each, int) else part_of(whole, each) for each in given
            ]
            if max(counts[key]) >= whole:
                cause = f"the teacher has only {whole:,} {LIMITS[key]}."
                raise SettingError(f"target_{key}", cause, "Ask for fewer.")
        rows = dict.fromkeys(product(*counts.values()))
        return [dict(zip(counts, row, strict=True)) for row in rows]


def most_parameters(budget: Budget) -> int:
    """A bound from any of the limits. Only biases and gates, at most half, cost no multiply-add."""
    factors = {"parameters": 1, "macs": 2, "bytes": 1 / _BYTES_PER_PARAMETER}
    return int(min(limit * factors[key] for key, limit in budget.items()))


def describe(budget: Budget) -> str:
    return " and ".join(f"{limit:,} {LIMITS[key]}" for key, limit in budget.items())
