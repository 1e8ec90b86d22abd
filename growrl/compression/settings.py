"""The settings of `growrl compress`."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import Field, PlainValidator, model_validator

from growrl.errors import GrowrlError, SettingError
from growrl.evaluation.settings import EnvironmentSettings
from growrl.format.actions import Actions, Choice
from growrl.options import LIMITS, MOST_EPISODES, Count, Options, Share, read_limit
from growrl.teachers.settings import TeacherSettings

_LARGEST, _MOST_BUDGETS = 10**11, 100
# A comma may also mark thousands or decimals, which the reader of one limit explains. But
# 800,400,200 is a list: it needs a folder, so one number that is written so is refused.
_NUMBER, _HUNDREDS = r"\d{1,3}(,\d{3})+|0?,\d+|\d+,\d+ ?%", r"[1-9]\d\d(,[1-9]\d\d)+"
_REINFORCE_SHARE = 4  # times `frames`
_FOR_CONTINUOUS_ACTIONS = {"frames": 20_000, "rounds": 8}


def _read_limit(value: object) -> int | float:
    if (limit := read_limit(value)) > _LARGEST:
        raise GrowrlError(f"{value!r:.40} is not allowed. It must be from 1 to {_LARGEST:,}")
    return limit


def _read_limits(value: Any) -> tuple[int | float, ...]:
    """One limit, a list of them, or several with commas between."""
    items = value if isinstance(value, list | tuple) else [] if value is None else [value]
    if isinstance(value, str):
        is_list = re.fullmatch(_HUNDREDS, value.strip()) or not re.fullmatch(_NUMBER, value.strip())
        items = value.strip(", ").split(",") if is_list else [value]
    if len(items) > _MOST_BUDGETS:
        raise GrowrlError(f"it lists {len(items):,} budgets. Give at most {_MOST_BUDGETS}")
    return tuple(dict.fromkeys(map(_read_limit, items)))


_Limits = Annotated[Any, PlainValidator(_read_limits)]


class _Budgets(Options):
    target_parameters: _Limits = ()
    """The most parameters: a count (6600), a share of the teacher's (5%) or a list (10%,5%,2%)."""
    target_macs: _Limits = ()
    """The most multiply-adds for one action, in the same forms. The student is shaped for speed."""
    target_bytes: _Limits = ()
    """The largest file, or the most bytes of constants in a C header, in the same forms."""
    keep: Share | None = Field(default=None, le=1)
    """Find the smallest student that keeps this share of the validation return, such as 95%."""
    dtype: str | None = None
    """The precision of the weights that are written: float32 (the default), float16 or int8."""
    arithmetic: Literal["float", "integer"] = "float"
    """What a C header computes in. Integer is for chips with no floating point, and has int8."""

    @property
    def targets(self) -> dict[str, tuple[int | float, ...]]:
        """The limits that were given, by their key in `LIMITS`."""
        return {key: given for key in LIMITS if (given := getattr(self, f"target_{key}"))}

    @property
    def several(self) -> bool:
        return any(len(given) > 1 for given in self.targets.values())

    @model_validator(mode="after")
    def _check_budgets(self) -> Self:
        if not self.targets and self.keep is None:
            raise GrowrlError(
                "No budget is given. Give --target-parameters, --target-macs, --target-bytes or "
                "--keep, as in --target-parameters 5%"
            )
        lists = [key for key, given in self.targets.items() if len(given) > 1]
        if len(lists) + (self.keep is not None) > 1:
            raise SettingError(f"target_{lists[-1]}", "a list goes with no other list or --keep")
        if lists and self.arithmetic == "integer":
            raise SettingError("arithmetic", "a header is written for one budget.", "Give one.")
        return self


class CompressionSettings(TeacherSettings, EnvironmentSettings, _Budgets):
    """Help lists the settings of the last base first."""

    seed: Count = Field(default=0, ge=0, lt=2**32)
    """Fixes the students' weights, the episodes played and the validation episodes."""
    frames: Count = Field(default=250_000, ge=10)
    """Frames that the teacher plays; a student plays a fifth as many in each round (default:
    250,000, or 20,000 for continuous actions)."""
    steps: Count = Field(default=40_000, ge=1, le=1_000_000)
    """Batches of 128 states in which a student is pruned; a round has a quarter as many."""
    rounds: Count = Field(default=2, ge=0, le=100)
    """Rounds of DAgger, in which a student plays and then learns on those states too (default: 2,
    or 8 for continuous actions)."""
    reinforce_frames: Count | None = Field(default=None, ge=0)
    """Frames in which the best student then learns from its own return, with the teacher's action
    values as the critic (default: four times `frames` on a boolean board, else 0)."""
    temperature: float | None = Field(default=None, gt=0)
    """The teacher's values are divided by this before the softmax (default: from their gaps)."""
    validation_episodes: Count = Field(default=100, ge=2, le=MOST_EPISODES)
    """The most episodes in a validation. It also aims to stay under half of `frames`."""
    test_episodes: Count | None = Field(default=None, ge=1, le=MOST_EPISODES)
    """Test episodes of teacher and student (default: as in the policy's own test, else 100)."""

    def for_environment(self, actions: Actions, *, is_board: bool) -> Self:
        """With the defaults for this kind of action, and for a boolean board such as MinAtar's."""
        if isinstance(actions, Choice):
            usual = _REINFORCE_SHARE * self.frames * is_board
            frames = usual if self.reinforce_frames is None else self.reinforce_frames
            return self.model_copy(update={"reinforce_frames": frames})
        if self.reinforce_frames:
            cause = "it needs the value of each action, and so one discrete action."
            raise SettingError("reinforce_frames", cause, "Leave it out.")
        if actions.counts:
            return self
        if self.temperature is not None:
            cause = "continuous actions are learned by their squared error, with no softmax."
            raise SettingError("temperature", cause, "Leave it out.")
        defaults = _FOR_CONTINUOUS_ACTIONS.items()
        return self.model_copy(update={k: v for k, v in defaults if k not in self.model_fields_set})
