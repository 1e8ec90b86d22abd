"""Recipes, strategies, and how they combine with what the user gave into complete settings."""

from collections.abc import Mapping
from typing import Any

from growrl.agents.atari import default_conditions
from growrl.agents.names import environment_id, is_minatar, looks_like_atari
from growrl.agents.shapes import Sizer
from growrl.errors import GrowrlError, SettingError
from growrl.options import clean_keys
from growrl.runs.settings import WITHOUT_REPLAY, Recipe, Settings
from growrl.runs.strategies import (
    RELEASE_1,
    small_start,
    strategy_settings,
    student_schedule,
    twin_schedule,
)
from growrl.tracking.schedule import Schedule

RECIPES: dict[Recipe, dict[str, Any]] = {
    "reference": {},
    "fast": {
        "frames": 3_000_000,
        "optimizer": "adam",
        "learning_rate": 5e-4,
        "optimizer_eps": 1e-5,
        "decay_to": 0.05,
        "loss": "mse",
        "n_step": 2,
        "update_every": 4,
        "target_every": 250,
        "epsilon_end": 0.01,
    },
    "mlp": {
        "network": "mlp:100",
        "frames": 300_000,
        "optimizer": "adam",
        "learning_rate": 1e-3,
        "optimizer_eps": 1e-8,
        "batch_size": 256,
        "gamma": 0.995,
        "loss": "mse",
        "replay_capacity": 8_000,
        "learning_starts": 1_000,
        "target_every": 100,
        "epsilon_start": 0.1,
    },
    "atari": {
        "network": "atari:32-64-64x384",
        "dueling": True,
        "noisy": True,
        "prioritized": True,
        "episodes": 500,
        "optimizer": "adam",
        "learning_rate": 1e-4,
        "optimizer_eps": 1e-8,
        "batch_size": 160,
        "update_every": 5,
        "replay_capacity": 5_000,
        "learning_starts": 160,
        "target_every": 1,
        "target_tau": 1e-3,
        "ramp": "exponential",
        "importance_frames": 5_000,
        "epsilon_start": 0.1,
        "epsilon_end": 0.01,
        "epsilon_frames": 5_000,
        "test_episodes": 10,
    },
    "atari-small": {
        "network": "pixels:16-32-32x128",
        "preprocessing": "40x40",
        "frame_skip": 4,
        "dueling": True,
        "clip_rewards": True,
        "frames": 300_000,
        "optimizer": "adam",
        "learning_rate": 5e-4,
        "optimizer_eps": 1.5e-5,
        "decay_to": 0.1,
        "loss": "mse",
        "n_step": 5,
        "update_every": 4,
        "target_every": 250,
        "learning_starts": 10_000,
        "epsilon_end": 0.01,
        "epsilon_frames": 40_000,
        # Without sticky actions a greedy policy wins or loses the same rally over and over.
        "evaluation_epsilon": 0.01,
        "validation_episodes": 10,
        "test_episodes": 10,
    },
    "ppo": {
        "agent": "ppo",
        "network": "mlp:128x128",
        "frames": 300_000,
        "optimizer": "adam",
        "learning_rate": 3e-3,
        "optimizer_eps": 1e-5,
        "batch_size": 64,
        "passes": 2,
        "learning_starts": 0,
    },
}

# The mlp recipe's own settings do not reliably solve MountainCar.
_MOUNTAIN_CAR = {
    "network": "mlp:64x64",
    "frames": 200_000,
    "training_episode_limit": 10_000,
    "n_step": 5,
    "gamma": 0.99,
    "replay_capacity": 50_000,
    "batch_size": 64,
    "learning_rate": 2e-3,
    "decay_to": 0.05,
}

_READ_FIRST = ("env", "recipe", "strategy", "replay", "preprocessing")

# A full-length run has this many validations, and these phase lengths. Shorter ones scale down.
_FULL_VALIDATIONS = 200
_FULL_PHASES = {"patience": 25, "warmup": 5}
_FEWEST_VALIDATIONS = 30
_SHORTEST_PONG = 3_000  # emulator frames
_VALIDATION_SHARE = 0.3  # a validation frame has no update, so this is under a fifth of the time


def merge(*layers: Mapping[str, Any]) -> dict[str, Any]:
    """Settings from `layers`, the later ones winning. Schedules merge key by key."""
    merged: dict[str, Any] = {}
    for layer in map(clean_keys, layers):
        if "schedule" in layer:
            schedule = layer["schedule"]
            if isinstance(schedule, Schedule):  # what it leaves unset is still scaled to the run
                schedule = schedule.model_dump(exclude_unset=True)
            if not isinstance(schedule, Mapping):
                raise SettingError("schedule", "it must be a table. Put its keys under [schedule].")
            layer["schedule"] = {**merged.get("schedule", {}), **clean_keys(schedule)}
        merged |= layer
    return merged


def resolve(*layers: Mapping[str, Any], start: int = 0) -> Settings:
    """Complete settings: defaults, then recipe and strategy, then each of `layers` in turn.

    What depends on the budget is scaled to the frames after `start`, unless a layer sets it.
    """
    given = merge(*layers)
    release_1 = given.pop(RELEASE_1, False)
    if "env" not in given:
        raise GrowrlError("No environment is given. Name one, as in --env breakout.")
    first = {key: given[key] for key in _READ_FIRST if key in given}
    named = Settings(**first, **WITHOUT_REPLAY)  # which is valid with replay and without
    as_stored = "preprocessing" in given and named.preprocessing == "release-1"
    conditions = {} if as_stored else default_conditions(named.env)
    atari = bool(conditions) or looks_like_atari(named.env)
    usual: Recipe = "fast" if is_minatar(environment_id(named.env)) else "atari" if atari else "mlp"
    recipe = named.recipe if "recipe" in given else usual
    base = merge(conditions, RECIPES[recipe], strategy_settings(named.strategy, recipe))
    base["recipe"] = recipe
    if recipe == "ppo" and is_minatar(environment_id(named.env)):
        base |= {key: getattr(named, key) for key in ("network", "frames")}
    if recipe == "mlp" and named.env == "MountainCar-v0":
        base |= _MOUNTAIN_CAR
    if not named.replay:
        base |= WITHOUT_REPLAY
    # Each stage reads checked values of the one before, and what the user gave wins in all.
    for derive in (_scaled_to_frames, _scaled_to_validations):
        base = merge(base, derive(Settings(**merge(base, given)), start))
    base = merge(base, small_start(Settings(**merge(base, given))))
    settings = Settings(**merge(base, given))
    given = merge(given, counted_targets(settings))
    settings = Settings(**merge(base, given))
    if "plan" in given.get("schedule", {}):
        return settings
    schedule = student_schedule(settings, release_1=release_1)
    schedule |= {} if release_1 else twin_schedule(settings)
    return Settings(**merge(base, {"schedule": schedule}, given))


def counted_targets(settings: Settings) -> dict[str, Any]:
    """The layer that turns each target that is a share of the starting network into a count."""
    if all(isinstance(limit, int) for limit in settings.schedule.targets.values()):
        return {}
    sizer = Sizer(**settings.model_dump(include={"env", "dueling", "preprocessing"}))
    counts = sizer.counts(settings.network, settings.schedule.targets)
    return {"schedule": {f"target_{key}": counts[key] for key in counts}}


def _scaled_to_frames(settings: Settings, start: int) -> dict[str, Any]:
    frames, defaults = settings.frames, Settings(env=settings.env)
    learning_starts = min(settings.learning_starts, frames // 2)
    span = frames - max(start, learning_starts)
    interval = min(defaults.validate_every, span // _FEWEST_VALIDATIONS)
    return {
        "learning_starts": learning_starts,
        "decay_start": min(frames // 2, settings.decay_end or frames),
        "decay_end": max(frames, settings.decay_start),
        "validate_every": max(interval, frames // _FULL_VALIDATIONS, 1),
        "score_every": max(
            1, min(defaults.score_every, defaults.score_every * frames // defaults.frames)
        ),
    }


def _scaled_to_validations(settings: Settings, start: int) -> dict[str, Any]:
    every = max(settings.validate_every, settings.frames_per_stretch)
    frames = settings.frames
    if settings.episodes and "Pong" in settings.env:  # the plan must fit even if every game is lost
        frames = min(frames, start + settings.episodes * _SHORTEST_PONG // settings.frame_skip)
    validations = frames // every - max(start, settings.learning_starts) // every
    share = min(1.0, validations / _FULL_VALIDATIONS)
    schedule: dict[str, Any] = {key: max(1, round(n * share)) for key, n in _FULL_PHASES.items()}
    schedule["every"] = max(1, validations // 8)
    # How many training scores a run will have is not known beforehand.
    if settings.score == "validation" and validations > 0:
        schedule["budget"] = validations
    return {"validation_frames": max(1, round(every * _VALIDATION_SHARE)), "schedule": schedule}
