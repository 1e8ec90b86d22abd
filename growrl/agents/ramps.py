"""Values that change over a run, as functions of the frame alone."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Ramp:
    """`first` up to frame `start`, then a straight line to `last` at frame `end` and after."""

    first: float
    last: float
    start: int
    end: int

    def __call__(self, frame: int) -> float:
        if frame >= self.end:
            return self.last
        if frame <= self.start:
            return self.first
        return self.first + (self.last - self.first) * (frame - self.start) / (
            self.end - self.start
        )
