"""Each strategy's schedule, for a run whose other settings are known."""

import math
from typing import Any

from growrl.agents.names import environment_id, is_minatar, parse_network
from growrl.runs.settings import Recipe, Settings, Strategy

PLANS: dict[Strategy, list[Any]] = {
    "static": [],
    "grow": [{"step": "dendrites", "repeats": 3}],
    "prune": [{"step": "prune", "repeats": 2}],
    "grow-prune": ["dendrites", {"step": "prune", "repeats": 2}],
}

_TARGET = 6_600  # 5% of the reference network
_PLACES = 64  # at which a 3x3 convolution reads a MinAtar frame
_SURPLUS = 2.0  # the student's size, in targets, before it is thinned
_PHASES = 6  # after the student takes over
_STUDENT_SHARE = 0.06  # of the frames


def strategy_settings(strategy: Strategy, recipe: Recipe) -> dict[str, Any]:
    """The strategy's plain plan, and what `recipe` adds to it."""
    settings: dict[str, Any] = {"schedule": {"plan": PLANS[strategy]}}
    if recipe == "reference" and strategy in ("grow", "grow-prune"):
        settings["schedule"]["cap_phases"] = True
        settings["scheduler"] = "plateau"
    return settings


def twin_schedule(settings: Settings) -> dict[str, Any]:
    """What `grow` adds where a twin can be trained. Both get one rate, so only growth differs."""
    if settings.strategy != "grow" or not settings.can_train_twin:
        return {}
    if "verdict" in settings.schedule.model_fields_set and settings.schedule.verdict != "twin":
        return {}
    return {"verdict": "twin", "lr_restart": None, "retry_lr_factor": 1.0}


def student_schedule(settings: Settings) -> dict[str, Any]:
    """What `grow-prune` does in place of its plain plan, or nothing where this was not tuned.

    The network trains whole for most of the budget and then teaches a small student. That one
    grows dendrites if they pay, is thinned to the target in two cuts, and is taught after each.
    """
    start, target = parse_network(settings.network), settings.schedule.target_parameters or _TARGET
    if not (
        (settings.strategy, settings.recipe, start.kind) == ("grow-prune", "fast", "conv")
        and is_minatar(environment_id(settings.env))
        and settings.score == "validation"
        and settings.replay
        and not (settings.dueling or settings.noisy)
        and (start.bottleneck or start.channels) * _PLACES * start.units[0] > 2 * _SURPLUS * target
    ):
        return {}
    validations = settings.schedule.budget or 1
    every = max(1, round(_STUDENT_SHARE * settings.frames / settings.validate_every / _PHASES))
    return {
        "plan": [
            {"step": "distill", "network": _student(target), "tolerance": 1},
            {"step": "dendrites", "layers": ["conv"]},
            {"step": "sparsify", "layers": ["conv", "hidden"], "tolerance": 1},
            "distill",
            {"step": "sparsify", "layers": ["hidden"]},
            "distill",
            "distill",
        ],
        "target_parameters": target,
        "trigger": "fixed",
        "first": max(1, validations - (_PHASES + 1) * every),
        "every": every,
        "deadline": 0.99,
        "tries": 1,
        "stages": 1,
        "sparsity": 0.25,
        "spread": "uniform",  # erk would starve the convolution, whose weights each serve 64 places
        "lr_restart": 0.01,
        "activation": "softsign",
        "temperature": 0.2,
        "distill_lr": 0.014,
        "distill_value_weight": 0.02,
        "distill_steps": min(20_000, math.ceil(settings.frames / 50)),
        "distill_states": 2 * min(settings.replay_capacity, settings.frames, 250_000),
    }


def _student(target: int) -> str:
    """A convolution, a narrow bottleneck, and some six hidden units to each of its channels."""
    weights = 0.9 * _SURPLUS * target / _PLACES
    bottleneck = max(1, round(math.sqrt(weights / 6)))
    channels = min(max(round(target / 250), 6), 32)
    return f"conv:{channels}-{bottleneck}x{max(2, round(weights / bottleneck))}"
