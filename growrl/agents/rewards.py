"""Standardising rewards as they arrive."""

import math
import warnings
from dataclasses import dataclass

_WARN_AFTER = 1_000


@dataclass
class RewardScale:
    """Maps a reward to its distance, in standard deviations, from the mean of all so far."""

    count: int = 0
    mean: float = 0.0
    squares: float = 0.0

    def __call__(self, reward: float) -> float:
        self.count += 1
        distance = reward - self.mean
        self.mean += distance / self.count
        self.squares += distance * (reward - self.mean)
        if self.squares:
            return (reward - self.mean) / math.sqrt(self.squares / self.count)
        if self.count == _WARN_AFTER:
            warnings.warn(
                f"The first {_WARN_AFTER:,} rewards were all {reward:g}, so standardising makes "
                "them all zero and leaves nothing to learn. Turn standardize_rewards off.",
                stacklevel=2,
            )
        return 0.0
