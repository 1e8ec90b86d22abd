"""The settings of `growrl compress`."""

import re
from typing import Annotated

from pydantic import BeforeValidator, Field

from growrl.options import MOST_EPISODES, Count, Options, parse_count, read_share


def _read_budget(value: object) -> int | float:
    """A share, as a float, or else a count."""
    if re.fullmatch(r".*%|0?[.,]\d+|\d+(\.\d+)?e-\d+", str(value).strip()):
        return read_share(value)
    return parse_count(value)


class CompressionSettings(Options):
    target_parameters: Annotated[int | float, BeforeValidator(_read_budget)] = Field(gt=0, le=1e8)
    """The most parameters that the student may have: 6600, or 5% of the teacher's (required)."""
    env: str | None = None
    """A MinAtar game or a Gymnasium id (default: the one that the policy names)."""
    seed: Count = Field(default=0, ge=0, lt=2**32)
    """Fixes the students' weights, the episodes played and the validation episodes."""
    frames: Count = Field(default=150_000, ge=10)
    """Frames that the teacher plays. Each refined student plays a fifth as many in each round."""
    steps: Count = Field(default=20_000, ge=1, le=1_000_000)
    """Batches of 128 states in one distillation."""
    rounds: Count = Field(default=3, ge=0, le=100)
    """Further distillations of the two best students, after each has added states of its own."""
    temperature: float = Field(default=0.1, gt=0)
    """The teacher's values are divided by this before the softmax."""
    validation_episodes: Count = Field(default=100, ge=2, le=MOST_EPISODES)
    """The most episodes in a validation. It also aims to stay under a fifth of `frames`."""
