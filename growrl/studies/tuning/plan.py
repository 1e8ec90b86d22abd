"""What a tuning file may say."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from growrl.errors import GrowrlError, within
from growrl.options import Count, Options
from growrl.runs.toml_files import read_settings
from growrl.studies.passwords import refuse_secrets
from growrl.studies.spec import Size, StudySpec, read_seeds, seeds_from

# Apart from a sweep's seeds, so that a later sweep is a fair test of what is found.
_FIRST_SEED = 1000


class TuneOptions(Options):
    """The [tune] table."""

    objective: Literal["return", "pareto"] = "return"
    """The best return, or the front of return against parameters."""
    size: Size | None = None
    """The parameter budget, as a count or a share of each game's dense network."""
    trials: Count = Field(default=40, ge=1, le=100_000)
    """Trials in all, those of earlier and concurrent processes included."""
    default_space: bool = True
    """Search the phase schedule, beside whatever [space] lists."""
    stop_early: bool = True
    """Stop trials that fall below the median. A Pareto search stops none."""
    winners: Count = Field(default=3, ge=0, le=100)
    """Trials that are run again on fresh seeds, and written as settings files."""
    fresh_seeds: Any = 5
    """A list, or a count of those after the tuning seeds."""
    sampler_seed: Count = Field(default=0, ge=0, lt=2**32)
    """Fixes the sampler's draws."""
    storage: str | None = None
    """An Optuna storage URL without a password (none: optuna.db in the study folder)."""
    name: str = Field(default="growrl", min_length=1, max_length=512)
    """The study's name in the storage."""

    @property
    def stops_early(self) -> bool:
        return self.stop_early and self.objective == "return"


class TuneSpec(StudySpec):
    seeds: Annotated[tuple[int, ...], seeds_from(_FIRST_SEED)] = (_FIRST_SEED, _FIRST_SEED + 1)
    """The seeds of every trial: a count, from seed 1000 on, or a list."""
    tune: TuneOptions = TuneOptions()
    space: dict[str, Any] = Field(default_factory=dict)
    """By setting: a list of choices, or a table with `low` and `high`."""

    @property
    def fresh_seeds(self) -> tuple[int, ...]:
        return read_seeds(self.tune.fresh_seeds, max(self.seeds) + 1)

    @model_validator(mode="after")
    def _check_fresh_seeds(self) -> Self:
        with within("tune.fresh_seeds"):
            if used := set(self.fresh_seeds) & set(self.seeds):
                raise GrowrlError(f"the trials use seed {min(used)}. List others")
        return self


def read_tuning(path: Path) -> TuneSpec:
    refuse_secrets(path)
    values = read_settings(path)
    with within(path):
        if isinstance(values.get("arms"), Mapping):
            raise GrowrlError("this file has arms. Run it with `growrl sweep`.")
        return TuneSpec.of(values, path)
