"""What `sweep` and `tune` share: their flags, their workers and their progress display."""

import argparse
import os
import shlex
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from datetime import timedelta
from pathlib import Path

from rich import progress as bars

from growrl.cli.display import plain_console
from growrl.cli.parsing import Parser, user_path
from growrl.cli.signals import stop_requests
from growrl.cli.tables import printable
from growrl.errors import GrowrlError, StoppedError
from growrl.studies.board import Status, StudyObserver
from growrl.studies.folder import StudyFolder
from growrl.studies.records import Manifest
from growrl.studies.runner import Runner
from growrl.studies.workers import LocalWorkers, Workers, usable_cores

_LINE_SECONDS = 30.0
_MOST_WORKERS = 4000


def add_study_flags(parser: Parser, dry_run: str) -> None:
    parser.usage = f"{parser.prog} STUDY.toml [--out DIR] [options]"
    add = parser.add_argument
    add("study", type=user_path, metavar="STUDY.toml", help="the study file")
    add("-o", "--out", type=user_path, metavar="DIR", help="the study folder (default: runs/STUDY)")
    add("--dry-run", action="store_true", help=dry_run)
    add("--workers", type=int, metavar="N", help="runs at once (default: one a core or worker)")
    add("--cluster", metavar="ADDRESS", help="run on this Dask scheduler, or scheduler file")


def prepare(arguments: argparse.Namespace) -> StudyFolder:
    """Check the flags and set up this process. Call it before anything imports torch."""
    if arguments.workers is not None and not 1 <= arguments.workers <= _MOST_WORKERS:
        raise GrowrlError(f"--workers must be from 1 to {_MOST_WORKERS:,}.")
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    return StudyFolder(arguments.out or Path("runs", arguments.study.stem))


@contextmanager
def running(arguments: argparse.Namespace, folder: StudyFolder) -> Iterator[Runner]:
    with (
        closing(_workers(arguments)) as workers,
        folder.claimed(arguments.study),
        stop_requests() as stopping,
        closing(StudyDisplay(stopping)) as display,
    ):
        display.notice(f"Folder: {folder.path}")
        yield Runner(folder, workers, display)


def conclude(folder: StudyFolder, manifest: Manifest) -> None:
    """Say what comes next, and stop with status 1 if runs failed."""
    failed = [entry for entry in manifest.runs if entry.error]
    finished = len(manifest.runs) - len(failed)
    print(f"\n{finished} of {len(manifest.runs)} runs have finished." if manifest.runs else "")
    for entry in failed:
        print(printable(f"Failed: {entry.arm}, {entry.game}, seed {entry.seed}: {entry.error}"))
    if finished or manifest.tuning:
        print(f"See the results with: growrl report {shlex.quote(str(folder.path))}")
    if failed:
        raise StoppedError(f"{len(failed)} failed. The same command tries those again.")


def _workers(arguments: argparse.Namespace) -> Workers:
    if arguments.cluster is None:
        return LocalWorkers(arguments.workers or usable_cores())
    from growrl.studies.cluster import ClusterWorkers

    return ClusterWorkers(arguments.cluster, arguments.workers)


class StudyDisplay(StudyObserver):
    """One bar for the whole study on a terminal, and a line now and then anywhere else."""

    def __init__(self, stop_requested: Callable[[], bool]) -> None:
        self._stop_requested, self._console = stop_requested, plain_console()
        self._bar = bars.Progress(
            bars.BarColumn(bar_width=None),
            bars.TextColumn("{task.description}", markup=False),
            console=self._console,
            auto_refresh=False,
            expand=True,
            transient=True,
        )
        self._task = self._bar.add_task("", total=1)
        self._live = self._console.is_terminal and not self._console.is_dumb_terminal
        self._printed = time.monotonic()

    def progressed(self, status: Status) -> None:
        parts = [f"{status.share:.0%}", f"{status.done}/{status.runs} runs"]
        parts += [f"{status.failed} failed"] if status.failed else []
        parts.append(f"{status.running} running" if status.running else "waiting for a worker")
        if status.seconds_left is not None:
            parts.append(f"{status.frames_per_second:,.0f} frames/s")
            parts.append(f"{timedelta(seconds=round(min(status.seconds_left, 1e9)))} left")
        line = "Writing checkpoints" if self.should_stop() else ", ".join(parts)
        if self._live:
            self._bar.start()
            self._bar.update(self._task, completed=status.share, description=line, refresh=True)
        elif time.monotonic() - self._printed > _LINE_SECONDS:
            self._printed = time.monotonic()
            self._console.print(line)

    def notice(self, message: str) -> None:
        self._console.print(printable(message))

    def should_stop(self) -> bool:
        return self._stop_requested()

    def close(self) -> None:
        if self._bar.live.is_started:
            self._bar.stop()
