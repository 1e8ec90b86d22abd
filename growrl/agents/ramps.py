"""Values that change over a run, as functions of the frame alone."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Ramp:
    """`first` up to frame `start`, then a straight line to `last` at frame `end` and after.

    An `exponential` one never quite arrives: it closes all but 1/e of the gap by `end`.
    """

    first: float
    last: float
    start: int
    end: int
    exponential: bool = False

    def __call__(self, frame: int) -> float:
        if frame >= self.end and (not self.exponential or self.end == self.start):
            return self.last
        if frame <= self.start:
            return self.first
        share = (frame - self.start) / (self.end - self.start)
        return self.first + (self.last - self.first) * (
            -math.expm1(-share) if self.exponential else share
        )
