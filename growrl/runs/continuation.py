"""Which settings a run keeps when it is resumed or branched, and which may change."""

from collections.abc import Callable, Mapping
from typing import Any

from growrl.errors import GrowrlError
from growrl.runs.folder import RunFolder
from growrl.runs.recipes import merge, resolve
from growrl.runs.settings import Settings

# These say where and for how long a run goes on, not what it does.
_FREE_ON_RESUME = (
    *("frames", "episodes", "backend", "device", "threads", "subprocesses"),
    *("checkpoint_every", "checkpoint_seconds", "keep_checkpoints"),
)
# The inherited networks, moments, replay and episode are only valid under these.
_FIXED_IN_BRANCH = (
    *("env", "recipe", "network", "seed", "episode_limit", "training_episode_limit"),
    *("frame_skip", "agent", "environments", "action_values", "dueling", "noisy"),
    *("prioritized", "standardize_rewards"),
    *("optimizer", "centered", "replay", "replay_capacity", "target_network"),
)
_SET_BY_STRATEGY = ("strategy", "schedule", "scheduler")
_SET_BY_BUDGET = ("decay_start", "decay_end")
_SET_BY_SPAN = ("validate_every", "validation_frames", "score_every")


def resumed_settings(
    folder: RunFolder, saved: Settings, frame: int, changes: Mapping[str, Any]
) -> Settings:
    """The settings with which the run in `folder` goes on from its checkpoint of `frame`."""
    # config.toml is newer than the checkpoint when an extended run has not yet saved again.
    recorded = folder.read_settings() if folder.config.exists() else saved
    settings = Settings(**merge(recorded.model_dump(), changes))
    for source, candidate in ((f"{folder.config}: ", recorded), ("", settings)):
        for key, before in saved:
            if key not in _FREE_ON_RESUME and getattr(candidate, key) != before:
                value = "the run's own" if key == "schedule" else repr(before)
                raise GrowrlError(
                    f"{source}{key}: a resumed run keeps its settings, so this must stay {value}. "
                    "To go on under other settings, branch with --from."
                )
    if settings.frames < min(frame, saved.frames):  # PPO ends its last rollout, past the budget
        raise GrowrlError(
            f"frames: the run is at frame {frame:,}, and this is the total. Give at least that."
        )
    return settings


def branched_settings(
    parent: Settings, frame: int, changes: Mapping[str, Any], notice: Callable[[str], None]
) -> Settings:
    """The settings of a run that leaves `parent` at `frame`, with `changes` applied."""
    changes = merge(changes)
    if "frames" not in changes and frame >= parent.frames:
        changes["frames"] = 2 * frame
        notice(f"The parent has used its budget, so the branch gets {frame:,} frames more.")
    asked = resolve(parent.model_dump(exclude={"schedule"}), changes, start=frame)
    for key in _FIXED_IN_BRANCH:
        if getattr(asked, key) != getattr(parent, key):
            raise GrowrlError(
                f"{key}: a branch keeps its parent's ({getattr(parent, key)!r}). "
                "Leave it out, or start a new run."
            )
    if asked.frames <= frame:
        raise GrowrlError(
            f"frames: the checkpoint is at frame {frame:,}, and this is the total. Give more, or "
            "branch from an earlier file in the parent's checkpoint folder."
        )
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
