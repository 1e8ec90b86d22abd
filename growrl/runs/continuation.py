"""Which settings a run keeps when it is resumed or branched, and which may change."""

from collections.abc import Callable, Mapping
from typing import Any

from growrl.errors import SettingError, within
from growrl.plugins import with_objects
from growrl.runs.folder import RunFolder
from growrl.runs.growth_plans import as_grown
from growrl.runs.recipes import counted_targets, merge, resolve
from growrl.runs.settings import HOUSEKEEPING, Settings
from growrl.runs.toml_files import dump_settings, read_settings
from growrl.runs.unused import repeatable

# These say where and for how long a run goes on, not what it does.
_FREE_ON_RESUME = ("frames", "episodes", "backend", "device", "threads", *HOUSEKEEPING)
# The inherited networks, moments, replay and episode are only valid under these.
_FIXED_IN_BRANCH = (
    *("env", "recipe", "network", "seed", "episode_limit", "training_episode_limit"),
    *("frame_skip", "preprocessing", "agent", "optimizer", "centered"),
)
_SET_BY_STRATEGY = ("strategy", "schedule", "scheduler", "reinforce_frames")
_SET_BY_BUDGET = ("decay_start", "decay_end")
_SET_BY_SPAN = ("validate_every", "validation_frames", "score_every")


def stored_settings(stored: Mapping[str, Any], given: Mapping[str, Any]) -> Settings:
    """Settings from a file, with the objects that are `given` again in place of their names."""
    return Settings(**{key: with_objects(value, given.get(key)) for key, value in stored.items()})


def resumed_settings(
    folder: RunFolder,
    stored: Mapping[str, Any],
    frame: int,
    changes: Mapping[str, Any],
    notice: Callable[[str], None],
) -> Settings:
    """The settings with which the run in `folder` goes on from its checkpoint of `frame`."""
    saved = recorded = stored_settings(stored, changes)
    if folder.config.exists() and _is_cut_short(folder.config.read_bytes(), saved):
        notice(f"{folder.config} is damaged. Writing it again from the checkpoint.")
        folder.config.unlink()
    # config.toml is newer than the checkpoint when an extended run has not yet saved again.
    if folder.config.exists():
        values = merge(stored, read_settings(folder.config))
        values.pop("defaults", None)
        with within(folder.config):
            recorded = _unchanged(saved, stored_settings(values, changes))
    wanted = merge(recorded.model_dump(), changes)
    wanted.pop("defaults", None)  # Stored settings are complete, so they need none.
    settings = _unchanged(saved, Settings(**merge(wanted, counted_targets(Settings(**wanted)))))
    if settings.frames < min(frame, saved.frames):  # PPO ends its last rollout, past the budget
        cause = f"the run is at frame {frame:,}, and this is the total."
        raise SettingError("frames", cause, "Give at least that.")
    return settings


def _is_cut_short(config: bytes, saved: Settings) -> bool:
    """Whether `config` was cut short by a crash or a broken copy, and not edited by the user.

    Such a file lacks the last setting, and each of its lines is all or part of one that we wrote.
    """
    whole = dump_settings(repeatable(saved), "").encode()
    lines = [line for line in config.rstrip(b"\0").splitlines() if not line.startswith(b"#")]
    last = next(line for line in whole.splitlines() if line.startswith(b"budget = "))
    return last not in lines and all(line in whole for line in lines)


def _unchanged(saved: Settings, settings: Settings) -> Settings:
    """`saved`, with what `settings` may change of it. Any other change is refused.

    Code is compared by its name, since a new process has new objects.
    """
    now, written = settings.model_dump(mode="json"), repeatable(saved)
    for key, before in saved.model_dump(mode="json", exclude=set(_FREE_ON_RESUME)).items():
        if now[key] not in (before, written[key]):
            value = "the run's own" if key == "schedule" else repr(before)
            cause = f"a resumed run keeps its settings, so this must stay {value}."
            raise SettingError(key, cause, "To go on under other settings, branch with --from.")
    return saved.model_copy(update=settings.model_dump(include=set(_FREE_ON_RESUME)))


def branched_settings(
    parent: Settings,
    frame: int,
    changes: Mapping[str, Any],
    notice: Callable[[str], None],
    grown_to: int | None = None,
) -> Settings:
    """The settings of a run that leaves `parent` at `frame`, with `changes` applied.

    If the network has `grown_to` some size, shares and plans go by that size and not by its name.
    """
    changes = merge(changes)
    if grown_to and changes.get("network", parent.network) == parent.network:
        changes.pop("network", None)
        planned = branched_settings(as_grown(parent, grown_to), frame, changes, notice)
        return planned.model_copy(update={"network": parent.network})
    if "frames" not in changes and frame >= parent.learning_frames:
        changes["frames"] = 2 * (used := max(frame, parent.frames))
        notice(f"The parent has used its budget, so the branch gets {used:,} frames more.")
    if changes.get("strategy") == "start-small" != parent.strategy:
        cause = "start-small limits the size from the first frame, so it cannot take over a run."
        raise SettingError("strategy", cause, "Start a new run.")
    limit = {"schedule": {"max_parameters": parent.schedule.max_parameters}}  # start-small needs it
    asked = resolve(parent.model_dump(exclude={"schedule"}), limit, changes, start=frame)
    if "strategy" in changes and asked.schedule.sparse_start and not parent.schedule.sparse_start:
        cause = f"{asked.strategy} is sparse from the first frame, so it cannot take over a run."
        raise SettingError("strategy", cause, "Start a new run.")
    now = asked.model_dump(mode="json")
    fixed = {*_FIXED_IN_BRANCH, *parent.algorithm.fixed_in_branch}
    for key, before in parent.model_dump(mode="json", include=fixed).items():
        if now[key] != before:
            cause = f"a branch keeps its parent's ({before!r})."
            raise SettingError(key, cause, "Leave it out, or start a new run.")
    if asked.learning_frames <= frame:
        cause = f"the checkpoint is at frame {frame:,}, and this is the total."
        raise SettingError("frames", cause, "Give more, or branch from an earlier checkpoint file.")
    # What the parent derived is derived again, for the new strategy and the frames that are left.
    inherited = parent.model_dump(
        exclude=set(_SET_BY_BUDGET if asked.frames != parent.frames else ())
    )
    if "strategy" in changes:
        inherited = {key: value for key, value in inherited.items() if key not in _SET_BY_STRATEGY}
    else:
        del inherited["schedule"]["budget"]
    for key in _SET_BY_SPAN:
        if getattr(parent, key) == getattr(resolve(parent.model_dump(exclude={key})), key):
            del inherited[key]
    return resolve(inherited, changes, start=frame)
