"""Each strategy's schedule, for a run whose other settings are known."""

from collections.abc import Mapping
from typing import Any

from growrl.agents.names import environment_id, is_minatar, parse_network
from growrl.agents.shapes import grid_shell
from growrl.errors import SettingError
from growrl.runs.common_settings import Strategy
from growrl.runs.growth_plans import Growth, dendrite_schedule, twin_schedule
from growrl.runs.settings import Settings
from growrl.runs.student_plans import has_student, student_schedule, with_reinforcement
from growrl.upgrades.settings import Defaults

# `default_plan` may replace those of `grow`, `dendrites` and `grow-prune`.
PLANS: dict[Strategy, list[Any]] = {
    "static": [],
    "grow": [{"step": "dendrites", "repeats": 3}],
    "dendrites": [{"step": "dendrites", "repeats": 3}],
    "prune": [{"step": "prune", "repeats": 2}],
    "grow-prune": ["dendrites", {"step": "prune", "repeats": 2}],
    "start-small": ["rewire"],
    "static-sparse": [],
    "set": [],
    "rigl": [],
    "gradual": [],
}

# The published sparse methods need no verdicts, and so no plan. The shares are those for DQN on
# Atari in Graesser et al. 2022, The State of Sparse Training in Deep Reinforcement Learning.
_SPARSE = {"target_parameters": 0.1, "sparse_start": True}
_REWIRING = {**_SPARSE, "periodic": ["rewire"], "rewire_ratio": 0.3}
_SPARSE_SCHEDULES: dict[Strategy, dict[str, Any]] = {
    "static-sparse": _SPARSE,
    "set": {**_REWIRING, "regrow": "set"},
    "rigl": {**_REWIRING, "regrow": "rigl"},
    "gradual": {"target_parameters": 0.1, "periodic": ["sparsify"], "periodic_from": 0.2},
}

_PRUNING = [{"step": "prune", "repeats": 2}, {"step": "distill"}]
_REWIRING_SHARE = 0.7  # of the validations


def strategy_settings(strategy: Strategy, recipe: str, defaults: Defaults) -> dict[str, Any]:
    """The strategy's plain plan, and what `recipe` adds to it."""
    settings: dict[str, Any] = {"schedule": {"plan": PLANS[strategy]}}
    settings["schedule"] |= _SPARSE_SCHEDULES.get(strategy, {})
    at_plateaus = ("dendrites",) if defaults.finds_size else ("grow", "grow-prune")
    if recipe == "reference" and strategy in at_plateaus:
        settings["schedule"]["cap_phases"] = True
        settings["scheduler"] = "plateau"
    if strategy == "start-small":
        settings["schedule"] |= {"verdict": "always", "lr_restart": None, "rewire_ratio": 0.06}
        if recipe == "large-batch":  # At the recipe's own rate it hardly learns Seaquest.
            settings["learning_rate"] = 2e-3
    return settings


def small_start(settings: Settings, start: int) -> dict[str, Any]:
    """The network and the timing of `start-small`, which depend on its limit and its length."""
    if settings.strategy != "start-small":
        return {}
    if (limit := settings.schedule.max_parameters) is None:
        cause = "start-small needs the most parameters that it may hold."
        raise SettingError("schedule.max_parameters", cause, "Give them, as in 6600.")
    rounds = max(1, round(_REWIRING_SHARE * (settings.schedule.budget or 1)))
    schedule = {"plan": [{"step": "rewire", "repeats": rounds}], "trigger": "fixed", "every": 1}
    if not is_minatar(environment_id(settings.env)):
        return {"schedule": schedule}
    norm = "+norm" * parse_network(settings.network).norm
    return {"schedule": schedule, "network": grid_shell(limit // 5 + 1) + norm}


def default_plan(
    settings: Settings, defaults: Defaults, usual: str, given: Mapping[str, Any]
) -> dict[str, Any]:
    """The settings of a growing strategy for which the user has given no plan.

    `usual` is the recipe's network. Unless the user has `given` one, the run starts smaller.
    """
    strategy, chooses_network = settings.strategy, "network" not in given
    if strategy == "dendrites":
        return {"schedule": dendrite_schedule(settings)}
    if strategy == "grow" and not defaults.finds_size:
        return {"schedule": twin_schedule(settings) if defaults.judges_by_twin else {}}
    if strategy not in ("grow", "grow-prune"):
        return {}
    if not defaults.finds_size:
        return {"schedule": student_schedule(settings, defaults)}
    growth = Growth(settings, usual, given)
    if strategy == "grow":
        return {"network": growth.start, "schedule": growth.schedule()}
    # The student is sized for the network that growth is expected to reach.
    teacher = settings.model_copy(update={"network": usual}) if chooses_network else settings
    every = settings.schedule.every if "every" in given.get("schedule", {}) else 0
    last: dict[str, int] = {}
    if has_student(teacher) and "reinforce_frames" not in given:
        teacher, last = with_reinforcement(teacher)
    schedule = student_schedule(teacher, defaults, every) or {"plan": _PRUNING}
    if growth.doublings:
        first, *others = schedule["plan"]
        waits = {"first": schedule.pop("first")} if "first" in schedule else {}
        schedule["plan"] = [growth.step(), first | waits, *others]
    schedule["budget"] = teacher.schedule.budget
    return {"network": growth.start, "schedule": schedule, **last}
