"""What a worker does: take a run as far as it is asked to, and describe it if it ends."""

import errno
import hashlib
import json
import os
import time
import traceback
import warnings
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from growrl.agents.seeds import JUDGING_EPISODE
from growrl.compression.settings import CompressionSettings
from growrl.errors import GrowrlError, InterruptedWorkError, StoppedError
from growrl.evaluation.protocol import Protocol
from growrl.files import is_full_disk, search_working_folder
from growrl.format.policy import read_policy
from growrl.plugins import label
from growrl.runs.folder import RunFolder
from growrl.runs.history import read_columns, read_events
from growrl.runs.observer import Observer
from growrl.runs.settings import Settings
from growrl.runtime import load_policy
from growrl.studies.code import OtherCodeError, require_code
from growrl.studies.jobs import CHECKPOINTING

_CURVE_POINTS = 50
_LAST_VALIDATIONS = 5


@dataclass(frozen=True)
class RunRequest:
    """Resume the run in `out`; failing that, branch off `origin`; failing that, start."""

    settings: dict[str, Any]
    out: Path
    origin: Path | None = None
    """The folder of the run that it branches off, or of its teacher."""
    changes: dict[str, Any] | None = None
    until: int | None = None
    """Pause at this frame."""
    code: dict[str, str] = field(default_factory=dict)
    """The fingerprint of the user's code that it must run with."""
    compress: Mapping[str, Any] | None = None
    """Settings of `growrl compress`. With them, it distils the run `origin` and does not train."""
    frames: range = range(0)
    """The frames that it is planned to play."""


@dataclass(frozen=True)
class Outcome:
    """With no findings, error or stop, the run has paused at a checkpoint."""

    findings: dict[str, Any] | None = None
    error: str | None = None
    details: str | None = None
    stop: OSError | StoppedError | None = None
    """What ends the whole study, since it is no fault of this run and would befall others."""
    notices: tuple[str, ...] = ()
    """The notes and warnings that `growrl train` would have shown."""


class _PausingObserver(Observer):
    def __init__(self, until: int | None, pause_at: Callable[[int], bool]) -> None:
        self._until, self._pause_at, self._frame = until, pause_at, 0
        self.notices: list[str] = []

    def notice(self, message: str) -> None:
        self.notices.append(message)

    def progressed(self, frame: int, frames: int, status: str) -> None:
        self._frame = frame

    def should_stop(self) -> bool:
        return self._pause_at(self._frame) or self._frame >= (self._until or float("inf"))


class _CompressionObserver(Observer):
    """Reports the share that is done as frames. With no checkpoints, a compression cannot pause."""

    def __init__(self, frames: range, report: Callable[[int], bool]) -> None:
        self._frames, self._report = frames, report

    def progressed(self, frame: int, frames: int, status: str) -> None:
        self._report(self._frames.start + len(self._frames) * frame // frames)


def perform(task: RunRequest, pause_at: Callable[[int], bool]) -> Outcome:
    """Work on `task`. `pause_at` hears each new frame count, and may ask for a pause."""
    search_working_folder()
    watcher = _PausingObserver(task.until, pause_at)
    with warnings.catch_warnings(record=True) as warned:
        outcome = _attempt(task, watcher, pause_at)
    return replace(outcome, notices=(*watcher.notices, *(str(w.message) for w in warned)))


def _attempt(task: RunRequest, watcher: Observer, report: Callable[[int], bool]) -> Outcome:
    try:
        require_code(task.settings, task.code)
        settings, run = Settings(**task.settings), RunFolder(task.out)
        if task.origin and task.compress is not None:
            teacher, observer = RunFolder(task.origin), _CompressionObserver(task.frames, report)
            return Outcome(_compress(settings, teacher, run, task.compress, observer))
        return Outcome(_findings(settings, run, run, _train(task, watcher)))
    except InterruptedWorkError:
        return Outcome()
    except OtherCodeError as error:
        return Outcome(stop=error)
    except (Exception, SystemExit) as error:  # from a user's network or environment, too
        if is_full_disk(error):
            return Outcome(stop=OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)))
        ours = isinstance(error, GrowrlError | StoppedError)
        message = str(error) if ours else f"{type(error).__name__}: {error}".partition("\n")[0]
        details = traceback.format_exc() if error.__cause__ or not ours else None
        # The message goes into study.json, whose paths must start at the study folder.
        message = message.replace(f"{task.out.parents[1]}{os.sep}", "")
        return Outcome(error=message, details=details)


def _train(task: RunRequest, watcher: Observer) -> dict[str, Any]:
    from growrl.runs import launch

    if RunFolder(task.out).checkpoints():
        return launch.resume(task.out, {key: task.settings[key] for key in CHECKPOINTING}, watcher)
    if task.origin:
        return launch.branch(task.origin, task.changes or {}, task.out, watcher, overwrite=True)
    return launch.start(Settings(**task.settings), task.out, watcher, overwrite=True)


def _compress(
    settings: Settings,
    teacher: RunFolder,
    run: RunFolder,
    given: Mapping[str, Any],
    observer: Observer,
) -> dict[str, Any]:
    """The findings of a student. Its frames and its time include those of its teacher."""
    from llvmlite.binding import get_host_cpu_name

    from growrl.compression import launch

    run.path.mkdir(parents=True, exist_ok=True)
    began, given = time.perf_counter(), {"env": settings.env, "seed": settings.seed, **given}
    result = launch.run(teacher.path, CompressionSettings(**given), run.policy, True, observer)
    student, test = result.students[0], result.student_test
    summary = json.loads(teacher.summary.read_bytes())
    taught_at = summary["frames"]
    summary["seconds"]["compression"] = time.perf_counter() - began
    summary |= {
        "strategy": "compress",
        "network": student.name,
        "frames": taught_at + result.teaching_frames,
        "validation_frames": summary["validation_frames"] + result.validation_frames,
        "parameters": student.size.parameters,
        "macs": student.size.macs,
        "policy_bytes": run.policy.stat().st_size,
        "test_return_mean": test.mean,
        "test_return_sem": test.sem,
        "processor": get_host_cpu_name(),
        "compression_pace": result.teacher.validation.seconds / result.teacher.validation.frames,
    }
    findings = _findings(settings, teacher, run, summary)
    findings["curve"].append((summary["frames"], findings["validation_return"]))
    return findings | {"marks": [(taught_at, "compress")]}


def _findings(
    settings: Settings, trained: RunFolder, run: RunFolder, summary: dict[str, Any]
) -> dict[str, Any]:
    """The fields of a `Result`, from the logs in `trained` and the policy in `run`."""
    frames, returns = read_columns(trained.validations, "frame", "return_mean")
    rows = np.arange(len(frames))
    groups = np.array_split(rows, min(len(rows), _CURVE_POINTS)) if len(rows) else []
    validation_return = _validate_policy(settings, run)
    if validation_return is None:
        if not len(returns):
            raise GrowrlError("The run had no validation. Lower validate_every.")
        validation_return = float(returns[-_LAST_VALIDATIONS:].mean())
    return {
        "summary": summary,
        "policy_digest": hashlib.sha256(run.policy.read_bytes()).hexdigest()[:12],
        "validation_return": validation_return,
        "curve": [(int(frames[g].mean()), float(f"{returns[g].mean():.4g}")) for g in groups],
        "growth": sorted({label(step.step) for step in settings.schedule.plan if step.growth}),
        "marks": [
            (event["frame"], "rollback" if event["kind"] == "rollback" else str(event["step"]))
            for event in read_events(trained)
            if event["kind"] in ("restructure", "rollback")
        ],
    }


def _validate_policy(settings: Settings, run: RunFolder) -> float | None:
    """The policy's return on new validation episodes; None if it needs its class to run.

    The run kept this policy for its validation score, which is therefore too high. Test episodes
    cannot serve either, since a study makes choices by this figure.
    """
    if read_policy(run.policy).graph is None:
        return None
    act, protocol = load_policy(run.policy).best, Protocol.of(settings)
    with closing(protocol.make_environment()) as env:
        episodes = settings.validation_episodes
        return protocol.play_validation(act, env, episodes, first=JUDGING_EPISODE).mean
