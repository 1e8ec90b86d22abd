"""How far a study has come."""

from growrl.studies.folder import StudyFolder
from growrl.studies.jobs import Job


class StudyProgress:
    """Counts runs, and the frames that were still to play when this process began."""

    def __init__(self, folder: StudyFolder) -> None:
        self.left: dict[str, int] = {}
        """By key, the frames that a job has yet to play."""
        self.done: set[str] = set()
        self.failed: dict[str, str] = {}
        """By key, the error."""
        self.running = 0
        self.unplanned: dict[object, tuple[int, int]] = {}
        """Runs and frames that are foreseen, and have no job yet."""
        self._folder, self._played = folder, 0

    def expect(self, job: Job) -> None:
        """Count `job`, and the trunks that it needs, towards the work that is left."""
        if job.key in self.left:
            return
        if self._folder.done(job):
            self.close(job)
            return
        frame = self._folder.frame(job)
        self.left[job.key] = job.frames.stop - max(frame or 0, job.frames.start)
        if job.origin and frame is None:
            self.expect(job.origin)

    def forget(self, job: Job) -> None:
        if job.key not in self.failed:
            self.left.pop(job.key, None)

    def reach(self, job: Job, frame: int) -> None:
        left = min(self.left[job.key], job.frames.stop - frame)
        self._played += self.left[job.key] - left
        self.left[job.key] = left

    def close(self, job: Job, error: str | None = None) -> None:
        self.left[job.key] = 0
        if error is None:
            self.done.add(job.key)
        else:
            self.failed[job.key] = error

    def status(self) -> tuple[int, int, str]:
        """The frames played, the frames in all, and the runs in words."""
        left = sum(self.left.values()) + sum(frames for _, frames in self.unplanned.values())
        runs = len(self.left) + sum(runs for runs, _ in self.unplanned.values())
        parts = [f"{len(self.done)}/{runs} runs"]
        parts += [f"{len(self.failed)} failed"] if self.failed else []
        parts += [f"{self.running} running"] if self.running else []
        parts += ["waiting for a worker"] if left and not self.running else []
        return self._played, self._played + left, ", ".join(parts)
