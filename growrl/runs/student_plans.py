"""The plan by which a small student takes over from a network on MinAtar."""

import math
from typing import Any

from growrl.agents.names import environment_id, is_minatar, parse_network
from growrl.agents.shapes import grid_shell, weights_within
from growrl.runs.settings import Settings
from growrl.upgrades.settings import Defaults

_TARGET = 6_600  # 5% of the reference network
_PLACES = 64  # at which a 3x3 convolution reads a MinAtar frame
_PHASES = 6  # after the student takes over
_STUDENT_SHARE = 0.06  # of the frames
_REINFORCE_SHARE = 0.05  # of the validations


def has_student(settings: Settings) -> bool:
    """Whether the run is of the kind for which this plan was tuned."""
    teacher = parse_network(settings.network)
    return (
        settings.recipe in ("fast", "large-batch")
        and teacher.kind == "conv"
        and is_minatar(environment_id(settings.env))
        and settings.score == "validation"
        and settings.replay
        and not (settings.dueling or settings.noisy)
        and (teacher.bottleneck or teacher.channels) * _PLACES * teacher.units[0]
        > 4 * _target(settings)
    )


def _target(settings: Settings) -> int:
    return weights_within(targets) if (targets := settings.schedule.targets) else _TARGET


def with_reinforcement(settings: Settings) -> tuple[Settings, dict[str, int]]:
    """`settings` without their last validations, and the setting that gives the student those."""
    budget = settings.schedule.budget or 0
    if not (last := round(_REINFORCE_SHARE * budget)):
        return settings, {}
    schedule = settings.schedule.model_copy(update={"budget": budget - last})
    shorter = settings.model_copy(update={"schedule": schedule})
    return shorter, {"reinforce_frames": last * settings.validate_every}


def student_schedule(settings: Settings, defaults: Defaults, every: int = 0) -> dict[str, Any]:
    """How `grow-prune` ends, or nothing if it has no student.

    The network trains for most of the budget and then teaches a student. That one is thinned to
    the target, and is taught again on its own states. Its start leaves room for phases of `every`
    validations, if that is given.
    """
    if not has_student(settings):
        return {}
    targets, target = settings.schedule.targets, _target(settings)
    validations = settings.schedule.budget or 1
    usual = _STUDENT_SHARE * settings.frames / settings.validate_every / _PHASES
    every = every or max(1, round(usual))
    rest = {"lr_restart": 1e-4}  # A thinned student's values are too rough to go on Q-learning.
    given = settings.schedule.model_dump(exclude_unset=True)
    steps = given.get("distill_steps", min(10_000, math.ceil(settings.frames / 300)))
    rate = given.get("distill_lr") or 0.02
    schedule: dict[str, Any] = {
        "plan": [
            {"step": "distill", "network": grid_shell(target), "tolerance": 1},
            {"step": "dendrites", "layers": ["conv"], "kind": "sparse"},
            {"step": "thin", "distill_steps": 4 * steps} | rest,
            *3 * [{"step": "distill", "distill_lr": rate / 4} | rest],
        ],
        **({} if targets else {"target_parameters": target}),
        "trigger": "fixed",
        "first": max(1, validations - (_PHASES + 1) * every),
        "every": every,
        "deadline": 0.99,
        "tries": 1,
        "lr_restart": 0.01,
        "activation": "softsign",
        "temperature": 0.2,
        "distill_lr": rate,
        "distill_value_weight": 0.02,
        "distill_regret_weight": 3.0,
        "distill_steps": steps,
        "distill_states": 2 * min(settings.replay_capacity, settings.frames, 250_000),
    }
    # The student starts many times as large as the target, which may exceed max_parameters.
    if defaults.student == "masked" or settings.schedule.max_parameters:
        schedule |= _small_student(target, settings.frames)
    if defaults.finds_size:  # Dendrites were not found to help a student.
        del schedule["plan"][1], schedule["activation"]
    return schedule


def _small_student(target: int, frames: int) -> dict[str, Any]:
    """A student of twice the target, which is masked by magnitude in two cuts."""
    weights = 0.9 * 2.0 * target / _PLACES
    bottleneck = max(1, round(math.sqrt(weights / 6)))
    channels = min(max(round(target / 250), 6), 32)
    network = f"conv:{channels}-{bottleneck}x{max(2, round(weights / bottleneck))}"
    return {
        "plan": [
            {"step": "distill", "network": network, "tolerance": 1},
            {"step": "dendrites", "layers": ["conv"]},
            {"step": "sparsify", "layers": ["conv", "hidden"], "tolerance": 1},
            "distill",
            {"step": "sparsify", "layers": ["hidden"]},
            "distill",
            "distill",
        ],
        "stages": 1,
        "sparsity": 0.25,
        "spread": "uniform",
        "distill_lr": 0.014,
        "distill_regret_weight": 0.0,
        "distill_steps": min(20_000, math.ceil(frames / 50)),
    }
