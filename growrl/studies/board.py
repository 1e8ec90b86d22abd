"""How far a study has come, and how its driver tells the caller."""

import time
from collections import deque
from dataclasses import dataclass

from growrl.studies.jobs import Job

_SPEED_SECONDS = 1800  # the estimate of time left looks back this far at most


@dataclass(frozen=True)
class Status:
    done: int
    failed: int
    running: int
    runs: int
    share: float
    """Of the frames that were still to play when this process began."""
    frames_per_second: float | None
    seconds_left: float | None


class StudyObserver:
    """Ignores everything. Override what you want to hear."""

    def progressed(self, status: Status) -> None:
        """Called a few times a second."""

    def notice(self, message: str) -> None:
        """A run or a trial has ended, or something else that the user should know."""

    def should_stop(self) -> bool:
        """True makes every run checkpoint, and the study raise `InterruptedWorkError`."""
        return False


class Board:
    """Counts runs and frames."""

    def __init__(self) -> None:
        self.done: set[str] = set()
        self.failed: dict[str, str] = {}
        self.running: set[str] = set()
        self.unplanned: dict[object, tuple[int, int]] = {}
        """Runs and frames that are foreseen, and have no job yet."""
        self._left: dict[str, int] = {}
        self._played, self._began = 0, time.monotonic()
        self._history: deque[tuple[float, int]] = deque()

    def knows(self, job: Job) -> bool:
        return job.key in self._left

    def expect(self, job: Job, frame: int | None) -> None:
        """`job` has a checkpoint of `frame`, and is to be run."""
        self._left[job.key] = job.frames.stop - max(frame or 0, job.frames.start)

    def forget(self, job: Job) -> None:
        if job.key not in self.failed:
            self._left.pop(job.key, None)

    def reach(self, job: Job, frame: int) -> None:
        left = min(self._left[job.key], job.frames.stop - frame)
        self._played += self._left[job.key] - left
        self._left[job.key] = left

    def close(self, job: Job, error: str | None = None) -> None:
        self._left[job.key] = 0
        if error is None:
            self.done.add(job.key)
        else:
            self.failed[job.key] = f"{job.label}: {error}"

    def status(self) -> Status:
        now, history = time.monotonic(), self._history
        if self._played:
            history.append((now, self._played))
        # The first half is left out: it has the time that workers took to start and compile.
        while history and now - history[0][0] > min((now - self._began) / 2, _SPEED_SECONDS):
            history.popleft()
        then, before = history[0] if history else (now, 0)
        speed = (self._played - before) / (now - then) if now - then > 2 else None
        left = sum(self._left.values()) + sum(frames for _, frames in self.unplanned.values())
        return Status(
            done=len(self.done),
            failed=len(self.failed),
            running=len(self.running),
            runs=len(self._left) + sum(runs for runs, _ in self.unplanned.values()),
            share=self._played / (self._played + left) if left else 1.0,
            frames_per_second=speed,
            seconds_left=left / speed if speed else None,
        )
