"""Recipes, strategies, and how they combine with what the user gave into complete settings."""

from bisect import bisect_left
from collections.abc import Mapping
from functools import partial
from typing import Any, TypeVar

from growrl.agents.atari import atari_spec, default_conditions, has_screens
from growrl.agents.names import environment_id, is_minatar, looks_like_atari
from growrl.agents.shapes import Sizer
from growrl.errors import GrowrlError, SettingError
from growrl.options import Options, clean_keys
from growrl.runs.settings import WITHOUT_REPLAY, Settings
from growrl.runs.strategies import default_plan, small_start, strategy_settings
from growrl.tracking.checks import TIMING, fits
from growrl.tracking.schedule import Schedule
from growrl.upgrades.settings import defaults_of, earlier_atari, upgrade_file

Some = TypeVar("Some", bound=Options)

RECIPES: dict[str, dict[str, Any]] = {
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
    "large-batch": {
        "network": "conv:16x128+norm",
        "frames": 5_000_000,
        "optimizer": "adam",
        "learning_rate": 1e-3,
        "optimizer_eps": 1e-3,
        "decay_to": 0.05,
        "loss": "mse",
        "n_step": 2,
        "batch_size": 128,
        "update_every": 32,
        "target_every": 30,
        "replay_capacity": 300_000,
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

# What a recipe changes on one environment, or on all of MinAtar's games.
_SPECIAL_CASES: dict[tuple[str, str], dict[str, Any]] = {
    ("ppo", "MinAtar"): {"network": "conv:16x128", "frames": 5_000_000},
    # Random play seldom crosses the road, so a shorter fall of epsilon can end before any reward.
    ("large-batch", "MinAtar/Freeway-v0"): {"epsilon_frames": 500_000},
    # The recipe's own settings do not reliably solve it.
    ("mlp", "MountainCar-v0"): {
        "network": "mlp:64x64",
        "frames": 200_000,
        "training_episode_limit": 10_000,
        "n_step": 5,
        "gamma": 0.99,
        "replay_capacity": 50_000,
        "batch_size": 64,
        "learning_rate": 2e-3,
        "decay_to": 0.05,
    },
}

SCALED = (
    *("learning_starts", "decay_start", "decay_end"),
    *("validate_every", "validation_frames", "score_every", "reinforce_frames"),
    *("schedule.patience", "schedule.warmup", "schedule.every", "schedule.budget"),
)
"""The settings whose defaults depend on the budget."""

_READ_FIRST = ("env", "recipe", "strategy", "replay")

# A full-length run has this many validations, and these phase lengths. Shorter ones scale down.
_FULL = Settings(env="breakout")
_FULL_VALIDATIONS = 200
_FULL_PHASES = {"patience": 25, "warmup": 5}
_FEWEST_VALIDATIONS = 30
_SHORTEST_PONG = 3_000  # emulator frames
_VALIDATION_SHARE = 0.3  # of the training frames, which comes to under a fifth of the time


def merge(*layers: Mapping[str, Any]) -> dict[str, Any]:
    """Settings from `layers`, the later ones winning. Schedules merge key by key."""
    merged: dict[str, Any] = {}
    for layer in map(clean_keys, layers):
        if "schedule" in layer:
            schedule = layer["schedule"]
            if isinstance(schedule, Schedule):  # Its unset fields are still scaled to the run.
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
    given = upgrade_file(merge(*layers))
    defaults, base = defaults_of(given), _recipe_and_strategy(given)
    given.pop("defaults", None)
    # The draft turns the user's text into values. Each stage derives more defaults from it.
    draft = Settings(**merge(base, given))
    for derive in (_scaled_to_frames, _scaled_to_validations, small_start):
        base = merge(base, derived := derive(draft, start))
        draft = _updated(draft, derived, unless=given)
    given = merge(given, counts := counted_targets(draft))
    draft = _updated(draft, counts, unless={})
    if "plan" not in given.get("schedule", {}):
        usual = base.get("network", _FULL.network)
        base = merge(base, default_plan(draft, defaults, usual, given))
    # Fixed timing may be shortened to fit the budget only if the strategy chose it, not the user.
    timings = [base["schedule"], *(s for s in base["schedule"]["plan"] if isinstance(s, dict))]
    chosen = any(own.get("trigger") == "fixed" for own in timings) and not fixes_timing(given)
    base["schedule"]["squeeze"] = chosen or not defaults.as_written
    for layer in map(merge, layers) if defaults.as_written else ():
        given |= draft.algorithm.switches_in(layer)
        if fixes_timing(layer) or "squeeze" in layer.get("schedule", {}):
            given["schedule"]["squeeze"] = layer["schedule"].get("squeeze", False)
    return _fitted(Settings(**merge(base, given)), given.get("schedule", {}))


def fixes_timing(layer: Mapping[str, Any]) -> bool:
    return not layer.get("schedule", {}).keys().isdisjoint(("plan", *TIMING))


def _fitted(settings: Settings, given: Mapping[str, Any]) -> Settings:
    """Lower the timing that was derived and not `given`, if that makes a fixed schedule fit."""

    def having(key: str, value: int) -> Settings:
        return _updated(settings, {"schedule": {key: value}}, unless={})

    def too_long(key: str, value: int) -> bool:
        return not fits(having(key, value).schedule)

    for key in ("first", "every"):
        if key not in given and not fits(settings.schedule):
            lower = range(1, getattr(settings.schedule, key) or 1)
            if most := bisect_left(lower, True, key=partial(too_long, key)):
                return having(key, most)
    return settings


def _recipe_and_strategy(given: Mapping[str, Any]) -> dict[str, Any]:
    """The defaults that follow from the names of the environment, the recipe and the strategy."""
    if "env" not in given:
        raise GrowrlError("No environment is given. Name one, as in --env breakout.")
    first = {key: given[key] for key in _READ_FIRST if key in given}
    named = Settings(**first, **WITHOUT_REPLAY)  # These pass its checks with or without replay.
    env, defaults = named.env, defaults_of(given)
    on_minatar = is_minatar(environment_id(env))
    earlier = earlier_atari(given, looks_like_atari(env), partial(atari_spec, env))
    usual = defaults.minatar_recipe if on_minatar else defaults.other_recipe
    if earlier is not None:
        usual = earlier.get("recipe", usual)
    elif has_screens(env):
        usual = defaults.atari_recipe
    recipe = named.recipe if "recipe" in given else usual
    own = strategy_settings(named.strategy, recipe, defaults)
    base = merge(earlier or {}, RECIPES[recipe], own)
    base["recipe"] = recipe
    if earlier is None:
        base |= default_conditions(env, RECIPES[recipe])
    for place in "MinAtar" if on_minatar else env, environment_id(env):
        base |= _SPECIAL_CASES.get((recipe, place), {})
    return base if named.replay else base | WITHOUT_REPLAY


def _updated(options: Some, changes: Mapping[str, Any], unless: Mapping[str, Any]) -> Some:
    """An unchecked copy of `options` with `changes`, except in the keys that `unless` has."""
    update = {key: value for key, value in changes.items() if key not in unless}
    if "schedule" in changes:
        own = unless.get("schedule", {})
        update["schedule"] = _updated(vars(options)["schedule"], changes["schedule"], own)
    return options.model_copy(update=update)


def counted_targets(settings: Settings) -> dict[str, Any]:
    """The layer that turns each target that is a share of the starting network into a count."""
    if all(isinstance(limit, int) for limit in settings.schedule.targets.values()):
        return {}
    sizer = Sizer(**settings.model_dump(include={"env", "dueling", "preprocessing"}))
    counts = sizer.counts(settings.network, settings.schedule.targets)
    return {"schedule": {f"target_{key}": counts[key] for key in counts}}


def _scaled_to_frames(settings: Settings, start: int) -> dict[str, Any]:
    frames = settings.frames
    learning_starts = min(settings.learning_starts, frames // 2)
    span = frames - max(start, learning_starts)
    interval = min(_FULL.validate_every, span // _FEWEST_VALIDATIONS)
    return {
        "learning_starts": learning_starts,
        "decay_start": min(frames // 2, settings.decay_end or frames),
        "decay_end": max(frames, settings.decay_start),
        "validate_every": max(interval, frames // _FULL_VALIDATIONS, 1),
        "score_every": max(1, min(_FULL.score_every, _FULL.score_every * frames // _FULL.frames)),
    }


def _scaled_to_validations(settings: Settings, start: int) -> dict[str, Any]:
    every = max(settings.validate_every, settings.frames_per_stretch)
    frames = settings.frames - settings.reinforce_frames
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
