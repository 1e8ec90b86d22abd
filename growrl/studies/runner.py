"""Running jobs: each only once, after the run that it starts from, on any free worker."""

import asyncio
import heapq
import itertools
import math
import threading
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any, TypeVar

from growrl.errors import InterruptedWorkError, StoppedError
from growrl.files import write_atomically
from growrl.runs.observer import Observer
from growrl.studies.folder import StudyFolder, pack, unpack
from growrl.studies.jobs import Job
from growrl.studies.progress import StudyProgress
from growrl.studies.records import Manifest, Result, write_record
from growrl.studies.work import Outcome, RunRequest
from growrl.studies.workers import WorkerDiedError, Workers

Value = TypeVar("Value")

_TICK_SECONDS = 0.25
_MOST_AT_ONCE = 4096
_TRIES = 3


class RunFailedError(Exception):
    """A job cannot be finished. The study goes on without it."""


async def settle(work: Iterable[Awaitable[Value]]) -> list[Value]:
    """Like `asyncio.gather`, but waits for all to end before it raises, so each can checkpoint."""
    ends = await asyncio.gather(*work, return_exceptions=True)
    errors = [end for end in ends if isinstance(end, BaseException)]
    if errors:
        raise min(errors, key=lambda error: isinstance(error, RunFailedError))
    return [end for end in ends if not isinstance(end, BaseException)]


class Runner:
    """Turns jobs into results. Its coroutines run under `drive`."""

    def __init__(self, folder: StudyFolder, workers: Workers, observer: Observer) -> None:
        self.folder, self.workers, self.observer = folder, workers, observer
        self.progress = StudyProgress(folder)
        self.manifest = Manifest(title="", baseline="", arms=[], runs=[])
        self.stopping = threading.Event()
        """Makes every job checkpoint and raise `InterruptedWorkError`."""
        self._threads = ThreadPoolExecutor(_MOST_AT_ONCE)
        self._job_locks: dict[str, asyncio.Lock] = {}
        self._queue: list[tuple[tuple[int, str, int], asyncio.Future[None]]] = []
        self._checked_for_damage: set[str] = set()
        self._fault: OSError | StoppedError | None = None
        self._noticed: set[tuple[str, str]] = set()
        self._arrivals = itertools.count()

    def drive(self, main: Callable[[], Coroutine[Any, Any, Value]]) -> Value:
        """Run `main()` to its end, keeping the observer informed."""

        async def supervised() -> Value:
            task = asyncio.create_task(main())
            while not task.done():
                await asyncio.wait([task], timeout=_TICK_SECONDS)
                if self.observer.should_stop():
                    self.stopping.set()
                self._admit()
                self.observer.progressed(
                    *self.progress.status(self.manifest, self.workers.capacity())
                )
            return task.result()

        try:
            # On a thread of its own, since a notebook already runs an event loop on this one.
            return self._threads.submit(asyncio.run, supervised()).result()
        finally:
            self.stopping.set()
            self._threads.shutdown(wait=False)

    def save(self, manifest: Manifest) -> None:
        self.manifest = manifest
        write_record(self.folder.manifest, manifest)

    def check_stop(self) -> None:
        if self._fault:
            raise self._fault
        if self.stopping.is_set():
            raise InterruptedWorkError("Stopped, with checkpoints. Run the same command to go on.")

    async def result(self, job: Job) -> Result:
        """Finish `job`, unless it has finished before. Raises `RunFailedError`."""
        await self.advance(job, None)
        result = self.folder.result(job)
        if result is None:
            raise RunFailedError("its result is gone from the study folder")
        return result

    async def advance(self, job: Job, until: int | None) -> None:
        """Take `job` to frame `until` at least, or to its end."""
        async with self._job_locks.setdefault(job.key, asyncio.Lock()):
            if job.key in self.progress.failed:
                raise RunFailedError(self.progress.failed[job.key])
            self._drop_damaged(job)
            self.progress.expect(job)
            if job.key in self.progress.done:
                return
            try:
                await self._advance(job, until or job.stop_at)
            except RunFailedError as error:
                self.progress.close(job, str(error))
                self.observer.say(f"FAILED {job.label}: {error}")
                raise
            except (OSError, StoppedError) as error:  # No other job could go on either.
                self._fault = self._fault or error
                self.stopping.set()
                raise

    def discard(self, job: Job) -> None:
        """Give up a paused job, and free its disk space."""
        in_use = self._job_locks.setdefault(job.key, asyncio.Lock()).locked()
        if job.disposable and not in_use and job.key not in self.progress.done:
            self.folder.run(job).thin_checkpoints(keep=0)
            self.progress.forget(job)

    def _drop_damaged(self, job: Job) -> None:
        """Delete the damaged checkpoints of `job`, once, so that it plays their frames again."""
        if job.key in self._checked_for_damage or (not job.stop_at and self.folder.done(job)):
            return
        self._checked_for_damage.add(job.key)
        for path in self.folder.drop_damaged(job):
            self.observer.notice(f"{path} is damaged. {job.label} plays its frames again.")
            self.progress.forget(job)

    async def _advance(self, job: Job, until: int | None) -> None:
        if job.origin and job.compress is not None and self._has_lost_policy(job.origin):
            job = replace(job, origin=replace(job.origin, name="the teacher", again=True))
        if job.origin and self.folder.frame(job) is None:
            try:
                await self.advance(job.origin, None)
            except RunFailedError as error:
                raise RunFailedError(f"the dense run that it starts from failed: {error}") from None
        await self._wait_for_worker(job)
        loop = asyncio.get_running_loop()
        try:
            self.check_stop()
            if job.stop_at and self.folder.frame(job) is None and self.folder.has_results_from(job):
                self.observer.notice(
                    f"{job.label} is played again, because its checkpoint is gone. Another kind of "
                    "processor gives another checkpoint than the finished arms had. If this is "
                    "one, delete the results of this game and seed, so that all arms start alike."
                )
            result = await loop.run_in_executor(self._threads, self._work, job, until, loop)
        finally:
            self.progress.running -= 1
            loop.call_later(0.01, self._admit)  # after whatever waited for this job has queued
        if result or job.stop_at:
            self.progress.close(job)
        if result and not job.disposable:
            score, size = result.summary.test_return_mean, result.summary.parameters
            self.observer.say(f"{job.label}: test return {score:.2f} with {size:,} parameters")

    def _has_lost_policy(self, job: Job) -> bool:
        """Whether only its result is left, as in a folder that was committed without runs/."""
        run = self.folder.run(job)
        return self.folder.done(job) and not (run.policy.exists() and run.summary.exists())

    def _work(self, job: Job, until: int | None, loop: asyncio.AbstractEventLoop) -> Result | None:
        """On a thread: hand `job` to workers until it ends or reaches `until`."""

        def pause_at(frame: int | None) -> bool:
            if frame is not None:
                loop.call_soon_threadsafe(self.progress.reach, job, frame)
            return self.stopping.is_set()

        task, deaths = self._task(job, until), 0
        while not until or (self.folder.frame(job) or 0) < until:
            self.check_stop()
            try:
                outcome = self.workers.run(task, pause_at)
            except WorkerDiedError as error:
                self.check_stop()
                deaths += 1
                if deaths == _TRIES:
                    raise RunFailedError(f"{error}, {_TRIES} times. Is memory short?") from None
                message = f"{job.label}: {error}. It goes on from its last checkpoint."
                loop.call_soon_threadsafe(self.observer.say, message)
                continue
            loop.call_soon_threadsafe(self._show_notices, job, outcome.notices)
            if outcome.stop:
                raise outcome.stop
            pause_at(self.folder.frame(job))
            if outcome.error or outcome.findings:
                return self._record(job, outcome)
        if job.stop_at:
            self.folder.run(job).thin_checkpoints(keep=1)
        return None

    def _show_notices(self, job: Job, notices: Iterable[str]) -> None:
        """Show each notice once for each arm. Its first sentence is the same on every seed."""
        for notice in notices:
            if (said := (job.name, notice.partition(". ")[0])) not in self._noticed:
                self._noticed.add(said)
                self.observer.notice(f"{job.label}: {notice}")

    def _task(self, job: Job, until: int | None) -> RunRequest:
        self.folder.prepare(job)
        run, origin = self.folder.run(job), None
        if job.origin and (job.parent or job.compress is not None):
            origin = self.folder.run(job.origin).path.absolute()
        elif job.origin and not run.checkpoints():
            run.clear()
            unpack(pack(self.folder.run(job.origin)), run)
        settings, changes = job.settings.model_dump(mode="json"), dict(job.changes or {})
        out, code = run.path.absolute(), dict(job.code)
        return RunRequest(settings, out, origin, changes, until, code, job.compress, job.frames)

    def _record(self, job: Job, outcome: Outcome) -> Result:
        run = self.folder.run(job)
        if outcome.findings is None:
            if outcome.details is None:
                raise RunFailedError(outcome.error)
            write_atomically(run.path / "error.txt", outcome.details.encode())
            raise RunFailedError(f"{outcome.error} (traceback in runs/{job.key}/error.txt)")
        if job.stop_at and self.folder.frame(job) != job.stop_at:
            end = outcome.findings["summary"]["frames"]
            raise RunFailedError(f"it ended at frame {end:,}. Lower branch_at.")
        try:
            edition = job.beginnings.edition
            result = Result(
                root=job.root, settings=job.identity, defaults=edition, **outcome.findings
            )
        except ValueError:
            raise RunFailedError("its return is not a finite number") from None
        write_record(self.folder.result_path(job.key), result)
        (run.path / "error.txt").unlink(missing_ok=True)
        if not job.settings.keep_checkpoints:
            run.thin_checkpoints(keep=0 if job.disposable else 1)
        return result

    async def _wait_for_worker(self, job: Job) -> None:
        """Lower seeds go first, game by game, so that a study cut short has whole comparisons."""
        loop = asyncio.get_running_loop()
        turn = loop.create_future()
        rank = (job.settings.seed, job.settings.env, next(self._arrivals))
        heapq.heappush(self._queue, (rank, turn))
        loop.call_soon(self._admit)  # after the jobs that began with this one have queued
        await turn

    def _admit(self) -> None:
        room = math.inf if self.stopping.is_set() else self.workers.capacity()
        while self._queue and self.progress.running < room:
            self.progress.running += 1
            heapq.heappop(self._queue)[1].set_result(None)
