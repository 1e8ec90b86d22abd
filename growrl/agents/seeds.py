"""Seeds for a run's parts. Training, validation and test episodes can never share one."""

import zlib
from typing import Literal

import numpy as np

Purpose = Literal["training", "validation", "test"]

_RANGE = 2**29  # three ranges stay under 2^31, the most that some environments take
_FIRST = {"training": 0, "validation": _RANGE, "test": 2 * _RANGE}

# Validation episodes that no run's validations reach: to re-evaluate, and to judge a finished run.
REEVALUATION_EPISODE, JUDGING_EPISODE = 2**27, 2**28


def part_seed(seed: int, part: str) -> int:
    """A 32-bit seed for the named part of the run with `seed`, unrelated to any other part's."""
    return int(np.random.SeedSequence([seed, zlib.crc32(part.encode())]).generate_state(1)[0])


class EpisodeSeeds:
    """`seeds[i]` is the environment's seed for episode i of one purpose in the run with `seed`."""

    def __init__(self, seed: int, purpose: Purpose) -> None:
        self._first, self._offset = _FIRST[purpose], part_seed(seed, purpose)

    def __getitem__(self, episode: int) -> int:
        return self._first + (self._offset + episode) % _RANGE
