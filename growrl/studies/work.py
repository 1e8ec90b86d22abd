"""What a worker does: take a run as far as it is asked to, and describe it if it ends."""

import traceback
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from growrl.errors import GrowrlError, InterruptedWorkError, StoppedError
from growrl.runs.folder import RunFolder
from growrl.runs.history import read_columns, read_events
from growrl.runs.observer import Observer, Progress
from growrl.runs.settings import Settings
from growrl.studies.jobs import HOUSEKEEPING

_CURVE_POINTS = 50
_LAST_VALIDATIONS = 5


@dataclass(frozen=True)
class Task:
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


class _Watcher(Observer):
    def __init__(self, until: int | None, pause_at: Callable[[int], bool]) -> None:
        self._until, self._pause_at, self._frame = until, pause_at, 0

    def progressed(self, progress: Progress) -> None:
        self._frame = progress.frame

    def should_stop(self) -> bool:
        return self._pause_at(self._frame) or self._frame >= (self._until or float("inf"))


def perform(task: Task, pause_at: Callable[[int], bool]) -> Outcome:
    """Work on `task`. `pause_at` hears each new frame count, and may ask for a pause."""
    try:
        summary = _train(task, _Watcher(task.until, pause_at))
        return Outcome(_findings(Settings(**task.settings), RunFolder(task.out), summary))
    except InterruptedWorkError:
        return Outcome()
    except (GrowrlError, StoppedError) as error:
        return Outcome(error=str(error))
    except (Exception, SystemExit) as error:  # from a user's network or environment, too
        cause = str(error).partition("\n")[0]
        return Outcome(error=f"{type(error).__name__}: {cause}", details=traceback.format_exc())


def _train(task: Task, watcher: Observer) -> dict[str, Any]:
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
    from growrl.agents.environments import make_environment
    from growrl.agents.evaluation import evaluate
    from growrl.agents.seeds import JUDGING_EPISODE, EpisodeSeeds
    from growrl.format.policy import read_policy
    from growrl.runtime import load_policy

    if read_policy(run.policy).graph is None:
        return None
    act, seeds = load_policy(run.policy).act, EpisodeSeeds(settings.seed, "validation")
    env = make_environment(settings.env, settings.episode_limit, frame_skip=settings.frame_skip)
    with closing(env):
        episodes = settings.validation_episodes
        return evaluate(act, env, seeds, episodes, first=JUDGING_EPISODE).mean
