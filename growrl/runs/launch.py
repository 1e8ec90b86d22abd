"""The three ways into a run: start one, resume one, or branch off one. Each returns its summary.

Each checks everything that it can before it writes a file.
"""

import shlex
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from growrl import surgery
from growrl.agents.agent import DivergedError
from growrl.agents.layers import as_policy
from growrl.errors import (
    EditedCodeError,
    GrowrlError,
    PluginError,
    SettingError,
    StoppedByPluginError,
    StoppedError,
)
from growrl.files import is_full_disk
from growrl.format.policy import read_policy
from growrl.plugins import name_of
from growrl.runs.assembly import assemble, isolated_torch
from growrl.runs.checkpoints import (
    RunCounters,
    damaged_checkpoints,
    load_checkpoint,
    load_newest,
    restore,
)
from growrl.runs.continuation import branched_settings, resumed_settings, stored_settings
from growrl.runs.folder import RunFolder
from growrl.runs.logs import begin_event_file, rewind_logs
from growrl.runs.observer import Observer
from growrl.runs.recipes import merge
from growrl.runs.run import Run, budget_flag
from growrl.runs.settings import Settings
from growrl.user_code import edited, fingerprint

_SILENT = Observer()
_BUDGETS = ("frames", "episodes")


def start(
    settings: Settings, out: Path, observer: Observer = _SILENT, *, overwrite: bool = False
) -> dict[str, Any]:
    """Train from scratch into the folder `out`."""
    folder, code = RunFolder(out), fingerprint(settings)
    with (
        isolated_torch(settings),
        closing(assemble(settings)) as parts,
        _claimed(folder, overwrite),
    ):
        counters = RunCounters(surgery.count_parameters(as_policy(parts.net)))
        opening = {"kind": "start", "reason": f"{name_of(settings.network)} on {settings.env}"}
        return Run(settings, parts, counters, folder, observer, code).finish(opening)


def resume(
    path: Path, changes: Mapping[str, Any] | None = None, observer: Observer = _SILENT
) -> dict[str, Any]:
    """Go on from the newest whole checkpoint in `path`. `changes` may raise `frames`."""
    folder = RunFolder(path)
    folder.require_run()
    with folder.locked(), _explained(folder):
        state = load_newest(folder, observer.notice)
        frame = state["tally"]["frame"]
        changes = merge(changes or {})
        settings = resumed_settings(folder, state["settings"], frame, changes, observer.notice)
        code = _unedited_code(folder, state["code"], settings, observer)
        summary = folder.read_summary()
        ended = all(getattr(settings, key) == state["settings"][key] for key in _BUDGETS)
        played = frame, frame + settings.frames - settings.learning_frames
        if summary and ended and summary["frames"] in played and _whole(folder, observer):
            flag = budget_flag(settings, summary["episodes"])
            observer.notice(f"This run has finished. To extend it, add {flag} with a new total.")
            return summary
        with isolated_torch(settings), closing(assemble(settings, state)) as parts:
            counters = restore(parts, state, settings)
            so_far = parts.agent.episodes
            if (settings.episodes or so_far) < min(so_far, state["settings"]["episodes"] or so_far):
                cause = f"the run has played {so_far:,}, and this is the total."
                raise SettingError("episodes", cause, "Give at least that.")
            folder.summary.unlink(missing_ok=True)
            for later, path in folder.checkpoints().items():
                if later > frame:  # It is damaged, and must not count as one of those kept.
                    path.unlink()
            rewind_logs(folder, state["logs"], frame, folder, observer)
            del state
            return Run(settings, parts, counters, folder, observer, code).finish()


def branch(
    source: Path,
    changes: Mapping[str, Any],
    out: Path,
    observer: Observer = _SILENT,
    *,
    overwrite: bool = False,
    check: Callable[[Settings], None] = lambda settings: None,
) -> dict[str, Any]:
    """Start a run in `out` from a checkpoint file, or from the newest one of a run folder.

    It inherits the networks, moments, replay, environment and logs, and gets a new tracker.
    `check` may refuse its settings before anything is written.
    """
    origin = RunFolder(source.resolve().parent.parent if source.is_file() else source)
    if origin.path.resolve() == out.resolve():
        raise GrowrlError(f"A branch cannot replace its parent in {out}. Give another --out.")
    state = load_checkpoint(source) if source.is_file() else load_newest(origin, observer.notice)
    frame, folder = state["tally"]["frame"], RunFolder(out)
    changes, stored = merge(changes), state["settings"]
    # Drop what the branch replaces in the parent's schedule, whose plug-ins may no longer exist.
    replaced = stored["schedule"] if "strategy" in changes else changes.get("schedule", {})
    schedule = {key: value for key, value in stored["schedule"].items() if key not in replaced}
    inherited = stored_settings(stored | {"schedule": schedule}, changes)
    size = _grown_to(inherited, state)
    settings = branched_settings(inherited, frame, changes, observer.notice, size)
    check(settings)
    code = fingerprint(settings)
    with isolated_torch(settings), closing(assemble(settings, state)) as parts:
        counters = restore(parts, state, settings, new_plan=True)
        counters.branched_at = frame
        with _claimed(folder, overwrite):
            rewind_logs(origin, state["logs"], frame, folder, observer)
            del state
            reason = f"strategy {settings.strategy} takes over from {inherited.strategy}"
            opening = {"kind": "branch", "reason": reason}
            return Run(settings, parts, counters, folder, observer, code).finish(opening)


def _grown_to(inherited: Settings, state: Mapping[str, Any]) -> int | None:
    """The size at a checkpoint, if a strategy that finds its size has outgrown its start."""
    decisions = state["tracker"]["progress"]["decisions"]
    if inherited.strategy not in ("grow", "grow-prune") or not decisions:
        return None
    size: int = decisions[-1]["parameters"]
    return size if size > state["tally"]["start_parameters"] else None


def _unedited_code(
    folder: RunFolder, stored: Mapping[str, str] | None, settings: Settings, observer: Observer
) -> dict[str, str]:
    """The fingerprint of the user's code, which may only have changed to mend a failed plug-in."""
    code = fingerprint(settings)
    if stored is None or not (modules := ", ".join(edited(stored, code))):
        return code
    if not folder.failure.exists():
        raise EditedCodeError(
            f"Your code in {modules} is not as it was when this run was made, and a resumed run "
            "keeps its code. Restore it, start a new run, or go on from the checkpoint with the "
            f"new code in a branch: growrl train --from {shlex.quote(str(folder.path))}"
        )
    observer.notice(f"The run goes on with the mended code in {modules}.")
    return code


def _whole(folder: RunFolder, observer: Observer) -> bool:
    """Whether a finished run's policy and config.toml are intact, and need no rewriting."""
    try:
        read_policy(folder.policy)
    except GrowrlError:
        if folder.policy.exists():
            observer.notice(f"{folder.policy} is damaged. Writing it again from the checkpoint.")
        return False
    return folder.config.exists()


@contextmanager
def _claimed(folder: RunFolder, overwrite: bool) -> Iterator[None]:
    """Lock `folder` for a new run. One that never reaches a checkpoint leaves no file behind."""
    with folder.locked(), _explained(folder):
        if not overwrite and (taken := [path for path in folder.contents() if path.stat().st_size]):
            if folder.checkpoints():
                cause = f"{folder.path} already holds a run. Go on with --resume, give"
            else:
                cause = f"A run would replace {taken[0]}. Give"
            raise GrowrlError(f"{cause} another --out, or replace it with --overwrite.")
        watched = folder.event_files()
        folder.clear()
        try:
            if watched:
                begin_event_file(folder, 0)
            yield
        finally:
            if not folder.checkpoints():
                folder.clear()


@contextmanager
def _explained(folder: RunFolder) -> Iterator[None]:
    """Turn whatever ends a run early into a message that says what is safe and how to go on."""
    path, again = shlex.quote(str(folder.path)), folder.resuming
    try:
        yield
    except PluginError as error:
        if not folder.checkpoints():
            raise
        with suppress(OSError):
            folder.failure.touch()
        outcome = f"{_intact(folder)} Mend it, then go on with: {again}"
        raise StoppedByPluginError(error.plugin, error.fault, outcome) from error.__cause__
    except DivergedError as error:
        raise StoppedError(
            f"{error}. {_intact(folder)} To go on from it at a lower rate: "
            f"growrl train --from {path} --learning-rate RATE"
        ) from None
    except FileExistsError as error:
        raise StoppedError(
            f"{error.filename} appeared during the run, and is left as it is. {_intact(folder)} "
            f"Move that file away first, and then finish the run with: {again}"
        ) from None
    except OSError as error:
        full = is_full_disk(error)
        cause = "The disk is full" if full else f"{error.filename or folder.path} failed"
        then = f"run: {again}" if folder.checkpoints() else "repeat the command."
        raise StoppedError(
            f"{cause} ({error.strerror or error}). {_intact(folder)} "
            f"{'Free some space' if full else 'Mend that'}, then {then}"
        ) from error


def _intact(folder: RunFolder) -> str:
    damaged = damaged_checkpoints(folder)
    frames = [frame for frame, path in folder.checkpoints().items() if path not in damaged]
    return f"The checkpoint of frame {frames[-1]:,} is intact." if frames else "Nothing was saved."
