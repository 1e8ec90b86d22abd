"""Where a growing run starts, how fast it grows, and how its growth is judged."""

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from growrl.agents.names import parse_network
from growrl.agents.shapes import Sizer
from growrl.errors import SettingError
from growrl.runs.settings import Settings

_START_SHARE = 1 / 32  # of the recipe's network
_SMALLEST_START, _LARGEST_START = 128, 6_600
# Behind a bottleneck a whole convolution has few parameters, so a network on a grid starts with it.
# Doubling it would look cheap, and would double the work. So that has to show a gain.
_GRID_START: dict[str, Any] = {"bottleneck": 2, "units": (32,)}
_GRID_DOUBLING = {"layers": ["bottleneck", "hidden"]}
_GRID_HALVING = {"layers": ["hidden"], "prune_ratio": 0.5}  # No trial mends a cut bottleneck.
_PROVEN_DOUBLINGS = _HALVINGS = 3
_WORTHWHILE_GAIN = 0.05
# Taking this share of each layer's units leaves about half of the weights.
_HALVING: dict[str, Any] = {"prune_ratio": 0.3, "criterion": "taylor"}

# These are shares of the validations.
_TRIAL_SHARE = 0.025
_TRUSTED_TRIAL_SHARE = 0.01  # Frames that are spent in too small a network are mostly lost.
_TRIM_AT = 0.5  # while the learning rate can still mend the cut
_HALVE_AT = 0.8  # when a trial shows most of what a cut will cost in the end
_DENDRITE_PATIENCE = 0.03


def _in_validations(setting: str, share: float, budget: int | None) -> dict[str, int]:
    """`setting` as a share of the run's validations, unless their number is unknown."""
    return {setting: max(1, round(share * budget))} if budget else {}


def twin_schedule(settings: Settings, verdict: str = "twin") -> dict[str, Any]:
    """Judge growth by a twin where one can be trained. Both learn at the same rate."""
    if "verdict" in settings.schedule.model_fields_set:
        verdict = settings.schedule.verdict
    if not settings.can_train_twin or verdict not in ("twin", "lenient"):
        return {}
    return {"verdict": verdict, "lr_restart": None, "retry_lr_factor": 1.0}


def dendrite_schedule(settings: Settings) -> dict[str, Any]:
    """The winner of experiments/dendrites/tuning-early.toml, where the run is like that search."""
    if settings.recipe != "large-batch" or parse_network(settings.network).kind != "conv":
        return twin_schedule(settings)
    schedule = {"plan": ["dendrites"], "repeats": 4, "layers": ["conv"], "activation": "relu"}
    patience = _in_validations("patience", _DENDRITE_PATIENCE, settings.schedule.budget)
    return schedule | patience | {"growth_patience": 0} | twin_schedule(settings, "lenient")


def as_grown(settings: Settings, size: int) -> Settings:
    """`settings` as if the run had started at `size`, without the trusted doublings up to there."""
    sizer = Sizer(**settings.model_dump(include={"env", "dueling", "preprocessing"}))
    made, plan = round(math.log2(size / sizer.parameters(settings.network))), []
    for step in settings.schedule.plan:
        own = settings.schedule.settings(step)
        if not step.growth or own.verdict != "lenient":
            plan.append(step)
        elif own.repeats > made:
            plan.append(step.model_copy(update={"repeats": own.repeats - made}))
    schedule = settings.schedule.model_copy(update={"plan": tuple(plan)})
    network = sizer.fit(settings.network, size) or settings.network
    return settings.model_copy(update={"network": network, "schedule": schedule})


class Growth:
    """Growth in large steps, early in the run.

    It often pays later than a trial lasts. So up to half of the size of `usual`, the recipe's
    network, it stays unless a trial shows it to be useless. Beyond that it has to show a gain.

    Attributes:
        start: The network that the run starts with.
        doublings: How often that network can double before it passes half of the usual size.
    """

    def __init__(self, settings: Settings, usual: str, given: Mapping[str, Any]) -> None:
        sizer = Sizer(**settings.model_dump(include={"env", "dueling", "preprocessing"}))
        size, self.start = sizer.parameters(settings.network), settings.network
        with suppress(SettingError):  # The recipe's network may not suit this environment.
            size = sizer.parameters(usual)
        self._on_grid = False
        if "network" not in given:
            shape, wanted = usual, max(int(_START_SHARE * size), _SMALLEST_START)
            if (name := parse_network(usual)).kind == "conv":
                shape, self._on_grid = str(replace(name, **_GRID_START)), True
                wanted = sizer.parameters(shape)
            limit = settings.schedule.max_parameters or math.inf
            self.start = sizer.fit(shape, int(min(wanted, _LARGEST_START, limit / 2))) or usual
        self.doublings = max(0, round(math.log2(size / 2 / sizer.parameters(self.start))))
        self._validations, self._given = settings.schedule.budget, given.get("schedule", {})
        self._judging: dict[str, Any] = {"lr_restart": None, "retry_lr_factor": 1.0}
        self._judging |= twin_schedule(settings, "lenient")
        self._lenient = self._judging.get("verdict") == "lenient"

    def schedule(self) -> dict[str, Any]:
        """The schedule of `grow`, which ends by giving back the units that it can do without."""
        trusted = [self._trusted(self.doublings)] if self.doublings else []
        proven = {"step": "grow", "repeats": _PROVEN_DOUBLINGS, "tries": 1 if trusted else 2}
        trim: dict[str, Any] = {"step": "trim", "tries": 1, **self._timed("first", _TRIM_AT)}
        plan = [*trusted, proven, trim]
        # Any other verdict would keep a halving whose loss is hidden by noise.
        if self._lenient:
            proven["verdict"] = trim["verdict"] = "twin"
            own = _HALVING | (_GRID_HALVING if self._on_grid else {})
            halving = {"step": "prune", "repeats": _HALVINGS, "tries": 1, **self._unset(own)}
            plan.append(halving | self._timed("first", _HALVE_AT))
        return {"plan": plan, **self._shared(), **self._timed("every", _TRIAL_SHARE)}

    def step(self) -> dict[str, Any]:
        """The same growth as one step of another plan. A teacher may reach the usual size.

        It keeps its own pace and rate, since the user's are for the other phases of that plan.
        """
        own = self._shared()
        kept = {key: own[key] for key in ("trigger", "lr_restart", "verdict") if key in own}
        return self._unset(own) | kept | self._pace() | self._trusted(self.doublings + 1)

    def _pace(self) -> dict[str, int]:
        return self._timed("every", _TRUSTED_TRIAL_SHARE if self._lenient else _TRIAL_SHARE)

    def _trusted(self, doublings: int) -> dict[str, Any]:
        # A lenient trial is so short that it often sees harm where there is none.
        own: dict[str, Any] = {"tries": 5 if self._lenient else 3, **self._pace()}
        own |= _GRID_DOUBLING if self._on_grid else {}
        return {"step": "grow", "repeats": doublings, **self._unset(own)}

    def _unset(self, own: dict[str, Any]) -> dict[str, Any]:
        """A step's `own` settings, without those that would override the user's schedule."""
        return {key: value for key, value in own.items() if key not in self._given}

    def _timed(self, setting: str, share: float) -> dict[str, int]:
        return _in_validations(setting, share, self._validations)

    def _shared(self) -> dict[str, Any]:
        shared = {"trigger": "fixed", "growth_patience": 0, "kind": "sparse"}
        return shared | {"min_gain": _WORTHWHILE_GAIN} | self._judging
