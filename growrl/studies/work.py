"""What a worker does: take a run as far as it is asked to, and describe it if it ends."""

import os
import traceback
import warnings
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from growrl.agents.evaluation import evaluate
from growrl.agents.seeds import JUDGING_EPISODE, EpisodeSeeds
from growrl.errors import GrowrlError, InterruptedWorkError, StoppedError, UnusedSettingWarning
from growrl.files import is_full_disk, search_working_folder
from growrl.format.policy import read_policy
from growrl.plugins import label
from growrl.runs.folder import RunFolder
from growrl.runs.history import read_columns, read_events
from growrl.runs.observer import Observer
from growrl.runs.scoring import Protocol
from growrl.runs.settings import Settings
from growrl.runtime import load_policy
from growrl.studies.jobs import HOUSEKEEPING

_CURVE_POINTS = 50
_LAST_VALIDATIONS = 5


@dataclass(frozen=True)
class RunRequest:
    """Resume the run in `out`; failing that, branch off `checkpoint`; failing that, start."""

    settings: dict[str, Any]
    out: Path
    checkpoint: Path | None = None
    changes: dict[str, Any] | None = None
    until: int | None = None
    """Pause at this frame."""


@dataclass(frozen=True)
class Outcome:
    """With neither findings nor an error, the run has paused at a checkpoint."""

    findings: dict[str, Any] | None = None
    error: str | None = None
    details: str | None = None
    full_disk: bool = False
    """The error is no fault of the run's, and would befall every other."""


class _Watcher(Observer):
    def __init__(self, until: int | None, pause_at: Callable[[int], bool]) -> None:
        self._until, self._pause_at, self._frame = until, pause_at, 0

    def progressed(self, frame: int, frames: int, status: str) -> None:
        self._frame = frame

    def should_stop(self) -> bool:
        return self._pause_at(self._frame) or self._frame >= (self._until or float("inf"))


def perform(task: RunRequest, pause_at: Callable[[int], bool]) -> Outcome:
    """Work on `task`. `pause_at` hears each new frame count, and may ask for a pause."""
    search_working_folder()
    try:
        # Controls and trials share one schedule, so some of its settings are bound to go unused.
        with warnings.catch_warnings(action="ignore", category=UnusedSettingWarning):
            summary = _train(task, _Watcher(task.until, pause_at))
            return Outcome(_findings(Settings(**task.settings), RunFolder(task.out), summary))
    except InterruptedWorkError:
        return Outcome()
    except (Exception, SystemExit) as error:  # from a user's network or environment, too
        ours = isinstance(error, GrowrlError | StoppedError)
        message = str(error) if ours else f"{type(error).__name__}: {error}".partition("\n")[0]
        details = traceback.format_exc() if error.__cause__ or not ours else None
        # The message goes into study.json, whose paths must start at the study folder.
        message = message.replace(f"{task.out.parents[1]}{os.sep}", "")
        return Outcome(None, message, details, is_full_disk(error))


def _train(task: RunRequest, watcher: Observer) -> dict[str, Any]:
    from growrl.runs import launch

    if RunFolder(task.out).checkpoints():
        return launch.resume(task.out, {key: task.settings[key] for key in HOUSEKEEPING}, watcher)
    if task.checkpoint:
        return launch.branch(task.checkpoint, task.changes or {}, task.out, watcher, overwrite=True)
    return launch.start(Settings(**task.settings), task.out, watcher, overwrite=True)


def _findings(settings: Settings, run: RunFolder, summary: dict[str, Any]) -> dict[str, Any]:
    frames, returns = read_columns(run.validations, "frame", "return_mean")
    rows = np.arange(len(frames))
    groups = np.array_split(rows, min(len(rows), _CURVE_POINTS)) if len(rows) else []
    validation_return = _validate_policy(settings, run)
    if validation_return is None:
        if not len(returns):
            raise GrowrlError("The run had no validation. Lower validate_every.")
        validation_return = float(returns[-_LAST_VALIDATIONS:].mean())
    return {
        "summary": summary,
        "validation_return": validation_return,
        "curve": [(int(frames[g].mean()), float(f"{returns[g].mean():.4g}")) for g in groups],
        "growth": sorted({label(step.step) for step in settings.schedule.plan if step.growth}),
        "marks": [
            (event["frame"], "rollback" if event["kind"] == "rollback" else str(event["step"]))
            for event in read_events(run)
            if event["kind"] in ("restructure", "rollback")
        ],
    }


def _validate_policy(settings: Settings, run: RunFolder) -> float | None:
    """The policy's return on new validation episodes; None if it needs its class to run.

    The score by which it was picked would flatter it, and test episodes must choose nothing.
    """
    if read_policy(run.policy).graph is None:
        return None
    act, seeds = load_policy(run.policy).best, EpisodeSeeds(settings.seed, "validation")
    with closing(Protocol.of(settings).make_environment()) as env:
        episodes, epsilon = settings.validation_episodes, settings.evaluation_epsilon
        return evaluate(act, env, seeds, episodes, first=JUDGING_EPISODE, epsilon=epsilon).mean
