"""The three ways into a run: start one, resume one, or branch off one. Each returns its summary.

Each checks everything that it can before it writes a file.
"""

import errno
import math
import shlex
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from torch import nn

from growrl import surgery
from growrl.agents.agent import DivergedError
from growrl.agents.atari import is_atari
from growrl.agents.layers import as_policy
from growrl.errors import GrowrlError, InterruptedWorkError, StoppedError
from growrl.runs.assembly import Parts, assemble, isolated_torch
from growrl.runs.checkpoints import load_checkpoint, load_newest
from growrl.runs.continuation import branched_settings, resumed_settings
from growrl.runs.folder import RunFolder
from growrl.runs.logs import Logs, rewind_logs
from growrl.runs.observer import Observer
from growrl.runs.results import write_results
from growrl.runs.run import Run, restore
from growrl.runs.settings import Settings
from growrl.runs.tally import Tally

_SILENT = Observer()
_BUDGETS = ("frames", "episodes")


def start(
    settings: Settings, out: Path, observer: Observer = _SILENT, *, overwrite: bool = False
) -> dict[str, Any]:
    """Train from scratch into the folder `out`."""
    folder = RunFolder(out)
    with (
        isolated_torch(settings),
        closing(assemble(settings)) as parts,
        _claimed(folder, overwrite),
    ):
        tally = Tally(surgery.count_parameters(as_policy(parts.net)))
        opening = {"kind": "start", "reason": f"{settings.network} on {settings.env}"}
        return _drive(settings, parts, tally, folder, observer, opening)


def resume(
    path: Path, changes: Mapping[str, Any] | None = None, observer: Observer = _SILENT
) -> dict[str, Any]:
    """Go on from the newest whole checkpoint in `path`. `changes` may raise `frames`."""
    folder = RunFolder(path)
    folder.require_run()
    with folder.locked(), _explained(folder):
        state = load_newest(folder, observer.notice)
        frame = state["tally"]["frame"]
        settings = resumed_settings(folder, Settings(**state["settings"]), frame, changes or {})
        summary = folder.read_summary()
        ended = all(getattr(settings, key) == state["settings"][key] for key in _BUDGETS)
        if summary and ended and summary.get("frames") == frame and folder.policy.exists():
            flag = "--episodes" if _out_of_episodes(settings, summary["episodes"]) else "--frames"
            observer.notice(f"This run has finished. To extend it, add {flag} with a new total.")
            return summary
        with isolated_torch(settings), closing(assemble(settings)) as parts:
            tally = restore(parts, state, settings)
            played = parts.agent.episodes
            if (settings.episodes or math.inf) < min(
                played, state["settings"]["episodes"] or played
            ):
                raise GrowrlError(
                    f"episodes: the run has played {played:,}, and this is the total. "
                    "Give at least that."
                )
            folder.summary.unlink(missing_ok=True)
            _rewind(folder, state, folder, observer)
            del state
            return _drive(settings, parts, tally, folder, observer, None)


def branch(
    source: Path,
    changes: Mapping[str, Any],
    out: Path,
    observer: Observer = _SILENT,
    *,
    overwrite: bool = False,
) -> dict[str, Any]:
    """Start a run in `out` from a checkpoint file, or from the newest one of a run folder.

    It inherits the networks, moments, replay, environment and logs, and gets a new tracker.
    """
    origin = RunFolder(source.resolve().parent.parent if source.is_file() else source)
    if origin.path.resolve() == out.resolve():
        raise GrowrlError(f"A branch cannot replace its parent in {out}. Give another --out.")
    state = load_checkpoint(source) if source.is_file() else load_newest(origin, observer.notice)
    frame, folder = state["tally"]["frame"], RunFolder(out)
    inherited = Settings(**state["settings"])
    settings = branched_settings(inherited, frame, changes, observer.notice)
    with isolated_torch(settings), closing(assemble(settings)) as parts:
        tally = restore(parts, state, settings, new_plan=True)
        tally.branched_at = frame
        with _claimed(folder, overwrite):
            _rewind(origin, state, folder, observer)
            del state
            reason = f"strategy {settings.strategy} takes over from {inherited.strategy}"
            opening = {"kind": "branch", "reason": reason}
            return _drive(settings, parts, tally, folder, observer, opening)


def _drive(
    settings: Settings,
    parts: Parts,
    tally: Tally,
    folder: RunFolder,
    observer: Observer,
    opening: Mapping[str, Any] | None,
) -> dict[str, Any]:
    observer.started(folder.path, settings, parts.backend, parts.backend_reason)
    if opening and settings.recipe == "mlp" and is_atari(settings.env):
        observer.notice("The mlp recipe is for classic control. For Atari, add --recipe atari.")
    with closing(Logs(folder)) as logs:
        run = Run(settings, parts, tally, folder, logs, observer)
        if opening:
            run.record(opening)
            run.checkpoint()
        folder.write_settings(settings, tally.branched_at)
        run.train()
        best = _best_policy(settings, parts, folder, observer)
        run.record_playoffs()
    observer.testing(settings.test_episodes)
    return write_results(settings, parts, best, tally, folder)


def _best_policy(
    settings: Settings, parts: Parts, folder: RunFolder, observer: Observer
) -> nn.Module:
    """The network to export. `observer` hears of what the budget left undone."""
    agent, target = parts.agent, settings.schedule.target_parameters
    flag = "--episodes" if _out_of_episodes(settings, agent.episodes) else "--frames"
    more = f"growrl train --resume {shlex.quote(str(folder.path))} {flag} TOTAL"
    try:
        with agent.paused():
            best = parts.tracker.best_network()
    except GrowrlError:
        if target is None:
            raise
        raise StoppedError(
            f"The run ended at frame {agent.frame:,}, before any network met "
            f"target_parameters ({target:,}), so there is no policy. Go on with: {more}"
        ) from None
    if parts.playoff.latest_wins(best, parts.net):
        best = parts.net
    if not agent.updates:
        observer.notice(f"The run ended before its first update. To train on: {more}")
    elif settings.schedule.plan and not parts.tracker.complete:
        observer.notice(f"The run ended before its plan did. To train on: {more}")
    return as_policy(best).cpu()


def _out_of_episodes(settings: Settings, played: int) -> bool:
    return played >= (settings.episodes or math.inf)


def _rewind(source: RunFolder, state: Mapping[str, Any], to: RunFolder, observer: Observer) -> None:
    for path in rewind_logs(source, state["logs"], to):
        observer.notice(f"{path} has lost entries. Training goes on, and the log has a gap.")


@contextmanager
def _claimed(folder: RunFolder, overwrite: bool) -> Iterator[None]:
    """Lock `folder` for a new run."""
    with folder.locked(), _explained(folder):
        if not overwrite and folder.holds_results():
            raise GrowrlError(
                f"{folder.path} already holds a run, or files that a run would replace. Go on with "
                "--resume, give another --out, or replace it with --overwrite."
            )
        folder.clear()
        yield


@contextmanager
def _explained(folder: RunFolder) -> Iterator[None]:
    """Turn whatever ends a run early into a message that says what is safe and how to go on."""
    path = shlex.quote(str(folder.path))
    again = f"growrl train --resume {path}"
    try:
        yield
    except InterruptedWorkError as stop:
        raise InterruptedWorkError(f"{stop}, with a checkpoint. Go on with: {again}") from None
    except DivergedError as error:
        raise StoppedError(
            f"{error}. {_intact(folder)} To go on from it at a lower rate: "
            f"growrl train --from {path} --learning-rate RATE"
        ) from None
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        cause = "The disk is full" if full else f"{error.filename or folder.path} failed"
        then = f"run: {again}" if folder.checkpoints() else "repeat the command."
        raise StoppedError(
            f"{cause} ({error.strerror or error}). {_intact(folder)} "
            f"{'Free some space' if full else 'Mend that'}, then {then}"
        ) from error


def _intact(folder: RunFolder) -> str:
    frames = list(folder.checkpoints())
    return f"The checkpoint of frame {frames[-1]:,} is intact." if frames else "Nothing was saved."
