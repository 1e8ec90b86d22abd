"""The search space: the default one over the phase schedule, and the file's own ranges.

The default space has these keys of `schedule`, without those that `[settings]` fixes or `[space]`
lists. V is the number of validations that a trial has. A trial draws only what can matter to its
plan and trigger, and a length's range shrinks to what lets the schedule run as drawn.

- `plan`: the strategy's own (default: `grow-prune`, with its other settings); dendrites then prune;
  prune, dendrites, prune; the same with distillation after each cut; or two distilled cuts and no
  dendrites.
- `trigger`: `plateau` or `fixed`.
- `patience` and `warmup`: V/50 to V/6, and 0 to V/20.
- `every` and `growth_patience`: V/20 to V/5, and 0 to V/10.
- `max_dendrites`: 1 to 4. `activation`: `sigmoid`, `tanh`, `relu` or `softsign`.
- `prune_ratio`: 0.2 to 0.8.
- `tolerance` and `lr_restart`: 0.01 to 0.3, and 0.1 to 2, on log scales.

A Pareto search with no budget also draws `size`, from 2% to 50% on a log scale.
"""

import re
from bisect import bisect_left
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import optuna
from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)

from growrl.errors import GrowrlError, SettingError, within
from growrl.options import TARGETS, Options, clean_keys
from growrl.runs.recipes import merge
from growrl.runs.settings import Settings
from growrl.studies.design import Design, Treatment
from growrl.studies.spec import LISTED_ABOVE, read_size
from growrl.studies.tuning.plan import TuneSpec
from growrl.studies.wording import setting_label
from growrl.tracking.checks import fits, require_fit, unread_settings
from growrl.tracking.schedule import Schedule
from growrl.tracking.steps.prune import Prune
from growrl.tracking.triggers import as_trigger

_GROW = {"step": "dendrites", "repeats": 4}  # `max_dendrites` decides how many of them happen
_PLANS = (
    [_GROW, "prune"],
    ["prune", _GROW, "prune"],
    ["prune", "distill", _GROW, "prune", "distill"],
    ["prune", "distill", "prune", "distill"],
)
# The default space's settings that make a plan longer, each with its least value.
_LENGTHS = {"patience": 1, "warmup": 0, "every": 1, "growth_patience": 0, "max_dendrites": 1}
_STEP_SETTING = re.compile(r"schedule\.plan\.(\d{1,4})\.(\w+)")

Point = dict[str, Any]


def _runs_as_drawn(schedule: Schedule, key: str, value: Any) -> bool:
    """Whether the plan reads the setting `key` at `value`, and then fits without being squeezed."""
    before, schedule = schedule, schedule.model_copy(update={key: value, "squeeze": False})
    if key == "trigger":
        return fits(schedule)
    if key in ("patience", "warmup", "every"):
        read = key in as_trigger(schedule.trigger).reads
    else:
        read = any(step.uses(key) for step in schedule.plan or [Prune()])
    # A long warm-up, for one, can leave no time for the patience that was drawn before it.
    allowed = unread_settings(before).keys() - {key}
    in_time = key not in _LENGTHS or fits(schedule)
    return read and in_time and unread_settings(schedule).keys() <= allowed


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
    optional: bool = False
    """It is drawn only in trials to which it matters, and only from the values that fit."""

    @property
    def extremes(self) -> list[Any]:
        """Each choice, or both ends of the range."""
        return list(self.choices.values()) or [self.low, self.high]

    @property
    def distribution(self) -> BaseDistribution:
        if self.choices:
            return CategoricalDistribution(list(self.choices))
        if isinstance(self.low, int):
            return IntDistribution(self.low, int(self.high), log=self.log)
        return FloatDistribution(self.low, self.high, log=self.log)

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
        wanted = spec.tune.default_space and "strategy" not in spec.settings
        own = {"strategy": "grow-prune"} if wanted else {}
        self.default = Treatment("default", own, spec.tune.size, spec.branch_at)
        for game in spec.games:
            self._check(untuned := self._settings({}, game))
            with within("the settings without [space], which the winners are compared with"):
                if spec.tune.winners:
                    require_fit(untuned.schedule)
        with within("space"):
            given = _flattened(spec.space)
        defaults = self._default_ranges(given) if spec.tune.default_space else {}
        self.dimensions: dict[str, Dimension] = {}
        for name, values in given.items():
            with within(f"space.{name}"):
                self.dimensions[name] = self._dimension(name, values)
        for name, values in defaults.items():
            if name in ("schedule.plan", "size"):
                with within(f"the default space's {name}"):
                    self.dimensions[name] = self._dimension(name, values)
            else:
                fields = values if isinstance(values, dict) else {"choices": {v: v for v in values}}
                self.dimensions[name] = Dimension(**fields, optional=True)
        if "schedule.plan" in defaults:
            # The strategy's own plan depends on the game and size, so it is drawn as "none given".
            plans = self.dimensions["schedule.plan"]
            choices = {"the strategy's own": None} | {
                name: plan
                for name, plan in plans.choices.items()
                if all(map(fits, self._shortest_schedules({"schedule.plan": plan})))
            }
            self.dimensions["schedule.plan"] = replace(plans, choices=choices)
        if not self.dimensions:
            raise GrowrlError("space: it is empty. List a setting, or set default_space = true.")
        if design.strict:
            self._refuse_idle(given)

    def draw(self, trial: optuna.Trial) -> Point:
        point: Point = {}
        for name, dimension in self.dimensions.items():
            if dimension.optional:
                point |= self._draw_what_runs(trial, name, point)
            elif (name, value := dimension.draw(trial, name)) != ("schedule.plan", None):
                point[name] = value
        return point

    def _draw_what_runs(self, trial: optuna.Trial, name: str, point: Point) -> Point:
        """Draw a setting of the default space from the values that would run as they are drawn.

        One that could not matter to this trial is left out, so the sampler learns from no noise.
        """
        dimension, key = self.dimensions[name], name.removeprefix("schedule.")
        queued = trial.study.get_trials(deepcopy=False)[trial.number].system_attrs
        if (before := queued.get("fixed_params", {}).get(name)) is not None:
            # An interrupted trial goes on with the value that it drew, so that its runs resume.
            if key in _LENGTHS:
                dimension = replace(dimension, low=before, high=before)
            return {name: dimension.draw(trial, name)}
        schedules = self._shortest_schedules(point)

        def runs(value: Any) -> bool:
            return all(_runs_as_drawn(schedule, key, value) for schedule in schedules)

        if key in _LENGTHS:
            lengths = range(_LENGTHS[key], int(dimension.high) + 1)
            if not (count := bisect_left(lengths, True, key=lambda length: not runs(length))):
                return {}
            high = lengths[count - 1]
            low = max(lengths[0], int(dimension.low * high / dimension.high))
            dimension = replace(dimension, low=low, high=high)
        elif len(possible := list(filter(runs, dimension.extremes))) < len(dimension.extremes):
            # Optuna cannot narrow a list of choices, so the one trigger that fits is not drawn.
            return {name: possible[0]} if possible and key == "trigger" else {}
        return {name: dimension.draw(trial, name)}

    def _shortest_schedules(self, point: Point) -> list[Schedule]:
        """Each game's schedule at `point`, with each length that is still to draw at its least."""
        shortest = {
            key: least if dimension.optional else min(dimension.extremes, key=lambda n: n or 0)
            for key, least in _LENGTHS.items()
            if (dimension := self.dimensions.get(f"schedule.{key}"))
            and f"schedule.{key}" not in point
        }
        schedules = (self._settings(point, game).schedule for game in self._spec.games)
        return [schedule.model_copy(update=shortest) for schedule in schedules]

    def _refuse_idle(self, given: Iterable[str]) -> None:
        """Refuse what no trial could use: a setting without effect, or a value that cannot fit."""
        points: list[Point] = [{}]
        for name, dimension in self.dimensions.items():
            points += [{name: value} for value in dimension.extremes if value is not None]
        self._design.refuse_shared_waste([self.treatment("", point) for point in points])
        for name in given:
            with within(f"space.{name}"):
                values = self.dimensions[name].extremes
                for value in values:
                    tried = (self._shortest_schedules(point | {name: value}) for point in points)
                    if not any(all(map(fits, schedules)) for schedules in tried):
                        for schedule in self._shortest_schedules({name: value}):
                            require_fit(schedule)
                if len(values) > 1 and not any(self._varies(name, point) for point in points):
                    raise GrowrlError(
                        "it has no effect on any trial, so all its values would give the same "
                        "run. Remove it."
                    )

    def _varies(self, name: str, point: Point) -> bool:
        """Whether the values of the setting `name` give different runs at `point`."""
        treatments = (self.treatment("", point | {name: v}) for v in self.dimensions[name].extremes)
        first, *others = map(self._design.effect, treatments)
        return any(other != first for other in others)

    def treatment(self, name: str, point: Point) -> Treatment:
        of_steps = {key: match for key in point if (match := _STEP_SETTING.fullmatch(key))}
        others = [key for key in point if key != "size" and key not in of_steps]
        settings = merge(*(_as_table(key, point[key]) for key in others))
        for key, match in of_steps.items():
            given = merge(self._spec.settings, settings).get("schedule", {}).get("plan", ())
            plan = [step.as_table() for step in Schedule(plan=given).plan]
            if int(match[1]) >= len(plan):
                raise GrowrlError(
                    f"the plan under [settings] has {len(plan)} steps. Give it, and count from 0."
                )
            plan[int(match[1])][match[2]] = point[key]
            settings = merge(settings, {"schedule": {"plan": plan}})
        size = point.get("size", self.default.size)
        return replace(self.default, name=name, size=size).changed(**settings)

    def _settings(self, point: Point, game: str | None = None) -> Settings:
        return self._design.settings(self.treatment("", point), game or self._spec.games[0])

    def _check(self, settings: Settings) -> None:
        """Check all but whether the schedule fits, which depends on the rest of a trial's draw."""
        squeezed = settings.schedule.model_copy(update={"squeeze": True})
        self._design.check(settings.model_copy(update={"schedule": squeezed}))

    def _value(self, name: str, typed: Any) -> Any:
        """The checked value of one setting, as JSON has it."""
        try:
            typed = read_size(typed) if name == "size" else typed
            for game in self._spec.games:
                self._check(self._settings({name: typed}, game))
        except SettingError as error:
            if error.setting != name:
                raise
            raise GrowrlError(f"{error.cause} {error.fix}".strip()) from None
        if name == "size":
            return typed
        value: Any = self._settings({name: typed}).model_dump(mode="json")
        for key in name.split("."):
            value = value[int(key) if isinstance(value, list) else key]
        return value

    def _dimension(self, name: str, values: Any) -> Dimension:
        if isinstance(values, list):
            choices = [self._value(name, typed) for typed in values]
            if not choices:
                raise GrowrlError("the list is empty. Give at least one choice.")
            return Dimension({setting_label(choice): choice for choice in choices})
        if not isinstance(values, Mapping):
            raise GrowrlError(
                "give a list of choices, or a range as in {low = 1, high = 5}. "
                "A fixed value belongs under [settings]."
            )
        ends = _Range(**values)
        low, high = self._value(name, ends.low), self._value(name, ends.high)
        if not {type(low), type(high)} <= {int, float}:
            raise GrowrlError("only numbers make a range. List the choices, as in ['a', 'b'].")
        if name == "size" and type(low) is not type(high):
            raise GrowrlError("one end is a count and the other a share. Write both the same way.")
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
        sized = self.default.size or any(key in fixed for key in TARGETS)
        sized = sized or any(f"schedule.{key}" in given for key in TARGETS)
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
    for key in values.keys() & LISTED_ABOVE.keys():
        raise GrowrlError(f"{key}: every trial spans all `{LISTED_ABOVE[key]}`. Remove it.")
    values |= {f"schedule.{key}": value for key, value in clean_keys(schedule).items()}
    if isinstance(values.get("schedule.plan"), Mapping):
        for place, step in values.pop("schedule.plan").items():
            if not isinstance(step, Mapping):
                raise GrowrlError("schedule.plan: list plans, or write as in plan.0.prune_ratio.")
            values |= {f"schedule.plan.{place}.{key}": value for key, value in step.items()}
    return clean_keys(values)


def _as_table(name: str, value: Any) -> dict[str, Any]:
    table, _, key = name.partition(".")
    return {table: {key: value}} if key else {name: value}
