"""The search space: the default one over the phase schedule, and the file's own ranges."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import optuna

from growrl.errors import GrowrlError, within
from growrl.options import Options, clean_keys, read_share
from growrl.runs.recipes import merge
from growrl.runs.settings import Settings
from growrl.studies.design import Design, Treatment
from growrl.studies.tuning.plan import TuneSpec

_GROW = {"step": "dendrites", "repeats": 4}  # `max_dendrites` decides how many of them happen
_PLANS = (
    [_GROW, "prune"],
    ["prune", _GROW, "prune"],
    ["prune", "distill", _GROW, "prune", "distill"],
    ["prune", "distill", "prune", "distill"],
)
_UNTUNABLE = {"env": "games", "seed": "seeds"}

Point = dict[str, Any]


def _plateau(settings: Settings) -> bool:
    return settings.schedule.trigger == "plateau"


def _grows(settings: Settings) -> bool:
    return any(step.step == "dendrites" for step in settings.schedule.plan)


def _prunes(settings: Settings) -> bool:
    return any(step.step == "prune" for step in settings.schedule.plan)


# A trial leaves out what could not matter to it, so that the sampler learns from no noise.
_NEEDS: dict[str, Callable[[Settings], bool]] = {
    "schedule.patience": _plateau,
    "schedule.warmup": _plateau,
    "schedule.every": lambda settings: settings.schedule.trigger == "fixed",
    "schedule.growth_patience": _grows,
    "schedule.max_dendrites": _grows,
    "schedule.activation": _grows,
    "schedule.prune_ratio": _prunes,
}


class _Range(Options):
    low: Any
    high: Any
    log: bool = False


@dataclass(frozen=True)
class Dimension:
    """Numbers from `low` to `high`, or else `choices` by the labels that Optuna stores."""

    choices: dict[Any, Any] = field(default_factory=dict)
    low: float = 0
    high: float = 0
    log: bool = False
    needs: Callable[[Settings], bool] | None = None

    def draw(self, trial: optuna.Trial, name: str) -> Any:
        if self.choices:
            return self.choices[trial.suggest_categorical(name, list(self.choices))]
        if isinstance(self.low, int):
            return trial.suggest_int(name, self.low, int(self.high), log=self.log)
        return trial.suggest_float(name, self.low, self.high, log=self.log)

    def __str__(self) -> str:
        if self.choices:
            return " | ".join(map(str, self.choices))
        return f"{self.low:,} to {self.high:,}{', on a log scale' if self.log else ''}"


class Space:
    """Making one checks each choice, and both ends of each range, on every game."""

    def __init__(self, spec: TuneSpec, design: Design) -> None:
        self._spec, self._design = spec, design
        own = {"strategy": "grow-prune"} if spec.tune.default_space else {}
        own = {} if "strategy" in spec.settings else own
        self.default = Treatment("default", own, spec.tune.size, spec.branch_at)
        self._check({})
        with within("space"):
            given = _flattened(spec.space)
        defaults = self._default_ranges(given) if spec.tune.default_space else {}
        self.dimensions: dict[str, Dimension] = {}
        for name, values in given.items():
            with within(f"space.{name}"):
                self.dimensions[name] = self._dimension(name, values)
        for name, values in defaults.items():
            with within(f"the default space's {name}"):
                self.dimensions[name] = replace(
                    self._dimension(name, values), needs=_NEEDS.get(name)
                )
        if "schedule.plan" in defaults:
            # The strategy's own plan depends on the game and size, so it is drawn as "none given".
            plans = self.dimensions["schedule.plan"]
            choices = {"the strategy's own": None, **plans.choices}
            self.dimensions["schedule.plan"] = replace(plans, choices=choices)
        if not self.dimensions:
            raise GrowrlError("space: it is empty. List a setting, or set default_space = true.")

    def draw(self, trial: optuna.Trial) -> Point:
        point: Point = {}
        for name, dimension in self.dimensions.items():
            if dimension.needs is None or dimension.needs(self._settings(point)):
                value = dimension.draw(trial, name)
                if (name, value) != ("schedule.plan", None):
                    point[name] = value
        return point

    def treatment(self, name: str, point: Point) -> Treatment:
        layers = [_nested(key, value) for key, value in point.items() if key != "size"]
        size = point.get("size", self.default.size)
        return replace(self.default, name=name, size=size).changed(**merge(*layers))

    def _settings(self, point: Point, game: str | None = None) -> Settings:
        return self._design.job(self.treatment("", point), game or self._spec.games[0], 0).settings

    def _check(self, point: Point) -> None:
        for game in self._spec.games:
            self._design.check(self._settings(point, game))

    def _value(self, name: str, typed: Any) -> Any:
        """The checked value of one setting, as JSON has it."""
        try:
            typed = read_share(typed) if name == "size" else typed
            self._check({name: typed})
        except GrowrlError as error:
            raise GrowrlError(str(error).removeprefix(f"{name}: ")) from None
        if name == "size":
            return typed
        table, _, key = name.rpartition(".")
        values = self._settings({name: typed}).model_dump(mode="json")
        return (values[table] if table else values)[key]

    def _dimension(self, name: str, values: Any) -> Dimension:
        if isinstance(values, list):
            choices = [self._value(name, typed) for typed in values]
            if not choices:
                raise GrowrlError("the list is empty. Give at least one choice.")
            return Dimension({_label(choice): choice for choice in choices})
        if not isinstance(values, Mapping):
            raise GrowrlError(
                "give a list of choices, or a range as in {low = 1, high = 5}. "
                "A fixed value belongs under [settings]."
            )
        ends = _Range(**values)
        low, high = self._value(name, ends.low), self._value(name, ends.high)
        if not {type(low), type(high)} <= {int, float}:
            raise GrowrlError("only numbers make a range. List the choices, as in ['a', 'b'].")
        if low >= high:
            raise GrowrlError(f"the range is empty. `high` must be above `low` ({low:g}).")
        if ends.log and low <= 0:
            raise GrowrlError("a log range must start above 0. Raise `low`, or remove `log`.")
        return Dimension(low=low, high=high, log=ends.log)

    def _default_ranges(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Phase lengths scale with the run. Whatever the file fixes or lists is left out."""
        schedule = self._settings({}).schedule
        validations = schedule.budget or 8 * schedule.every

        def lengths(low: int, high: int, fewest: int) -> dict[str, int]:
            return {"low": max(fewest, validations // low), "high": max(3, validations // high)}

        schedule_ranges = {
            "plan": list(_PLANS),
            "trigger": ["plateau", "fixed"],
            "patience": lengths(50, 6, 1),
            "warmup": lengths(validations + 1, 20, 0),
            "every": lengths(20, 5, 1),
            "growth_patience": lengths(validations + 1, 10, 0),
            "max_dendrites": {"low": 1, "high": 4},
            "activation": ["sigmoid", "tanh", "relu", "softsign"],
            "prune_ratio": {"low": 0.2, "high": 0.8},
            "tolerance": {"low": 0.01, "high": 0.3, "log": True},
            "lr_restart": {"low": 0.1, "high": 2.0, "log": True},
        }
        fixed = merge(self._spec.settings, *self._spec.game_settings.values()).get("schedule", {})
        ranges: dict[str, Any] = {
            f"schedule.{key}": value for key, value in schedule_ranges.items() if key not in fixed
        }
        sized = self.default.size or "target_parameters" in fixed
        sized = sized or "schedule.target_parameters" in given
        if self._spec.tune.objective == "pareto" and not sized:
            ranges["size"] = {"low": 0.02, "high": 0.5, "log": True}
        if "strategy" in given:
            ranges.pop("schedule.plan", None)
        return {name: values for name, values in ranges.items() if name not in given}


def _flattened(space: Mapping[str, Any]) -> dict[str, Any]:
    """`schedule.patience`, whether it was written as a dotted key, in quotes or in a table."""
    values = clean_keys(space)
    schedule = values.pop("schedule", {})
    if not isinstance(schedule, Mapping):
        raise GrowrlError("schedule: name one of its settings, as in schedule.patience.")
    for key in values.keys() & _UNTUNABLE.keys():
        raise GrowrlError(f"{key}: every trial spans all `{_UNTUNABLE[key]}`. Remove it.")
    return clean_keys({**values, **{f"schedule.{key}": value for key, value in schedule.items()}})


def _nested(name: str, value: Any) -> dict[str, Any]:
    table, _, key = name.partition(".")
    return {table: {key: value}} if key else {name: value}


def _label(choice: Any) -> Any:
    """A choice as Optuna can store it. A plan reads as in `prune, dendrites(repeats=4)`."""
    if isinstance(choice, list):
        return ", ".join(map(_label, choice)) or "nothing"
    if isinstance(choice, dict):
        own = [f"{key}={json.dumps(value)}" for key, value in choice.items() if key != "step"]
        return f"{choice['step']}({', '.join(own)})" if own else choice["step"]
    return choice
