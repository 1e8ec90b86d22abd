"""Where a growing run starts, how fast it grows, and how its growth is judged."""

import math
from contextlib import suppress
from typing import Any

from growrl.agents.shapes import Sizer
from growrl.errors import SettingError
from growrl.runs.settings import Settings

_START_SHARE = 1 / 32  # of the recipe's network
_SMALLEST_START, _LARGEST_START = 128, 6_600
_TRIAL_SHARE = 0.025  # of the validations
_TRIM_AT = 0.5  # of the validations, while the learning rate can still mend the cut
_PROVEN_DOUBLINGS = 3
_WORTHWHILE_GAIN = 0.05


def twin_schedule(settings: Settings, verdict: str = "twin") -> dict[str, Any]:
    """Judge growth by a twin where one can be trained. Both learn at the same rate."""
    if "verdict" in settings.schedule.model_fields_set:
        verdict = settings.schedule.verdict
    if not settings.can_train_twin or verdict not in ("twin", "lenient"):
        return {}
    return {"verdict": verdict, "lr_restart": None, "retry_lr_factor": 1.0}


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

    def __init__(self, settings: Settings, usual: str, chooses_network: bool) -> None:
        sizer = Sizer(**settings.model_dump(include={"env", "dueling", "preprocessing"}))
        size, self.start = sizer.parameters(settings.network), settings.network
        with suppress(SettingError):  # The recipe's network may not suit this environment.
            size = sizer.parameters(usual)
        if chooses_network:
            wanted = min(max(int(_START_SHARE * size), _SMALLEST_START), _LARGEST_START)
            limit = settings.schedule.max_parameters
            self.start = sizer.fit(usual, min(wanted, limit // 2) if limit else wanted) or usual
        self.doublings = max(0, round(math.log2(size / 2 / sizer.parameters(self.start))))
        self._validations = settings.schedule.budget
        self._judging: dict[str, Any] = {"lr_restart": None, "retry_lr_factor": 1.0}
        self._judging |= twin_schedule(settings, "lenient")

    def schedule(self) -> dict[str, Any]:
        """The schedule of `grow`, which ends by giving back the units that stay unused."""
        trusted = [{"step": "grow", "repeats": self.doublings}] if self.doublings else []
        proven = {"step": "grow", "repeats": _PROVEN_DOUBLINGS, "tries": 1 if trusted else 2}
        if self._judging.get("verdict") == "lenient":
            proven["verdict"] = "twin"
        trim: dict[str, Any] = {"step": "trim", "tries": 1}
        if self._validations:
            trim["first"] = max(1, round(_TRIM_AT * self._validations))
        return {"plan": [*trusted, proven, trim], **self._shared()}

    def step(self) -> dict[str, Any]:
        """The same growth as one step of another plan. A teacher may reach the usual size."""
        return {"step": "grow", "repeats": self.doublings + 1, **self._shared()}

    def _shared(self) -> dict[str, Any]:
        shared = {"trigger": "fixed", "growth_patience": 0, "tries": 3, "kind": "sparse"}
        if self._validations:
            shared["every"] = max(1, round(_TRIAL_SHARE * self._validations))
        return shared | {"min_gain": _WORTHWHILE_GAIN} | self._judging
