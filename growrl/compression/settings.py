"""The settings of `growrl compress`."""

import re
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, PlainValidator, model_validator

from growrl.errors import GrowrlError, SettingError
from growrl.options import LIMITS, MOST_EPISODES, Count, Options, Share, read_limit

_LARGEST, _MOST_BUDGETS = 10**11, 100


def _read_limit(value: object) -> int | float:
    if (limit := read_limit(value)) > _LARGEST:
        raise GrowrlError(f"{value!r:.40} is not allowed. It must be from 1 to {_LARGEST:,}")
    return limit


def _read_limits(value: Any) -> tuple[int | float, ...]:
    """One limit, a list of them, or several with commas between."""
    items = value if isinstance(value, list | tuple) else [] if value is None else [value]
    # A comma may also mark decimals or thousands, which the reader of one limit explains.
    if isinstance(value, str) and not re.fullmatch(
        r"\s*(\d{1,3}(,\d{3})+|0?,\d+|\d+,\d+ ?%)\s*", value
    ):
        items = value.strip(", ").split(",")
    if len(items) > _MOST_BUDGETS:
        raise GrowrlError(f"it lists {len(items):,} budgets. Give at most {_MOST_BUDGETS}")
    return tuple(dict.fromkeys(map(_read_limit, items)))


_Limits = Annotated[Any, PlainValidator(_read_limits)]


class CompressionSettings(Options):
    target_parameters: _Limits = ()
    """The most parameters: a count (6600), a share of the teacher's (5%) or a list (10%,5%,2%)."""
    target_macs: _Limits = ()
    """The most multiply-adds for one action, in the same forms."""
    target_bytes: _Limits = ()
    """The largest policy file, in the same forms."""
    keep: Share | None = Field(default=None, le=1)
    """Find the smallest student that keeps this share of the validation return, such as 95%."""
    network: Any = None
    """The class, as module:Class, for a .pt file's weights or for an SB3 zip's own extractor."""
    weights_key: str | None = None
    """Where a .pt file has the weights, as in agent.online (default: wherever they fit)."""
    statistics: Path | None = None
    """A .npz file with the `mean` and `var` by which the teacher's observations were normalised."""
    env: str | None = None
    """A MinAtar game or a Gymnasium id (default: the one that the policy names)."""
    seed: Count = Field(default=0, ge=0, lt=2**32)
    """Fixes the students' weights, the episodes played and the validation episodes."""
    frames: Count = Field(default=250_000, ge=10)
    """Frames that the teacher plays. The best student plays a fifth as many in each round."""
    steps: Count = Field(default=40_000, ge=1, le=1_000_000)
    """Batches of 128 states in which a shell is thinned. A round has a quarter as many."""
    rounds: Count = Field(default=2, ge=0, le=100)
    """Further distillations of the best student, each after it has added states of its own."""
    temperature: float | None = Field(default=None, gt=0)
    """The teacher's values are divided by this before the softmax (default: from their gaps)."""
    validation_episodes: Count = Field(default=100, ge=2, le=MOST_EPISODES)
    """The most episodes in a validation. It also aims to stay under half of `frames`."""

    @property
    def targets(self) -> dict[str, tuple[int | float, ...]]:
        """The limits that were given, by their key in `LIMITS`."""
        return {key: given for key in LIMITS if (given := getattr(self, f"target_{key}"))}

    @property
    def several(self) -> bool:
        return any(len(given) > 1 for given in self.targets.values())

    @model_validator(mode="after")
    def _check_budgets(self) -> Self:
        if not self.targets and self.keep is None:
            raise GrowrlError(
                "No budget is given. Give --target-parameters, --target-macs, --target-bytes or "
                "--keep, as in --target-parameters 5%"
            )
        lists = [key for key, given in self.targets.items() if len(given) > 1]
        if len(lists) + (self.keep is not None) > 1:
            raise SettingError(f"target_{lists[-1]}", "a list goes with no other list or --keep")
        return self
