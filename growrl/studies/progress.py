"""How far a study has come."""

from growrl.studies.jobs import Job


class StudyProgress:
    """Counts runs, and the frames that were still to play when this process began."""

    def __init__(self) -> None:
        self.done: set[str] = set()
        self.failed: dict[str, str] = {}
        """By key, the error."""
        self.running: set[str] = set()
        self.unplanned: dict[object, tuple[int, int]] = {}
        """Runs and frames that are foreseen, and have no job yet."""
        self._left: dict[str, int] = {}
        self._played = 0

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
            self.failed[job.key] = error

    def status(self) -> tuple[int, int, str]:
        """The frames played, the frames in all, and the runs in words."""
        left = sum(self._left.values()) + sum(frames for _, frames in self.unplanned.values())
        runs = len(self._left) + sum(runs for runs, _ in self.unplanned.values())
        parts = [f"{len(self.done)}/{runs} runs"]
        parts += [f"{len(self.failed)} failed"] if self.failed else []
        parts += [f"{len(self.running)} running"] if self.running else []
        parts += ["waiting for a worker"] if left and not self.running else []
        return self._played, self._played + left, ", ".join(parts)
