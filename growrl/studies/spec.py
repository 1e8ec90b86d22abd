"""What a study file may say. Settings stay as typed here; `design` resolves and checks them."""

import re
from collections import Counter
from collections.abc import Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from growrl.agents.names import parse_network, short_name
from growrl.compression.settings import CompressionSettings
from growrl.errors import GrowrlError, SettingError, suggest, unknown, within
from growrl.files import as_path
from growrl.options import (
    Count,
    Options,
    clean_key,
    clean_keys,
    parse_count,
    read_limit,
    read_share,
)
from growrl.runs.recipes import merge
from growrl.runs.settings import Settings
from growrl.runs.toml_files import read_settings
from growrl.studies.folder import StudyFolder
from growrl.studies.jobs import COMPRESSION_KEYS
from growrl.studies.passwords import refuse_secrets

Control = Literal["dense", "no-dendrites", "scratch"]

_MOST_SEEDS = 10_000
_FIRST_GRID_SEED = 1_000_000
LISTED_ABOVE = {"env": "games", "seed": "seeds"}


def read_seeds(value: Any, first: int = 0) -> tuple[int, ...]:
    """A list of seeds, or a count of them from `first` on."""
    if isinstance(value, list | tuple):
        seeds = [parse_count(seed) for seed in value]
    else:
        seeds = list(range(first, first + min(parse_count(value), _MOST_SEEDS + 1)))
    if not 1 <= len(seeds) <= _MOST_SEEDS:
        raise GrowrlError(f"give 1 to {_MOST_SEEDS:,} seeds, as a count (5) or a list ([3, 4])")
    if not all(0 <= seed < 2**32 for seed in seeds):
        raise GrowrlError("a seed must be from 0 to 2^32 - 1")
    return _distinct(tuple(seeds))


def seeds_from(first: int) -> BeforeValidator:
    return BeforeValidator(lambda value: read_seeds(value, first))


def _distinct(values: tuple[Any, ...]) -> tuple[Any, ...]:
    if twice := [value for value, count in Counter(values).items() if count > 1]:
        raise GrowrlError(f"{twice[0]!r} is given twice. Remove one")
    return values


def _as_list(value: Any) -> Any:
    """One value as a list of one, and "a, b" as two."""
    if isinstance(value, str) and not re.search(r"\d,\d", value):
        return [name.strip() for name in value.split(",") if name.strip()]
    return value if isinstance(value, list | tuple) else [value]


def _read_scalable(name: str) -> str:
    network = parse_network(name)
    if network.kind not in ("conv", "mlp"):
        raise GrowrlError(f"{name!r} cannot be scaled. List conv or mlp shapes, as in 'conv:4x32'")
    return str(network)


def _read_control(name: Any) -> str:
    control = clean_key(name).replace("_", "-").replace(" ", "-")
    if control not in get_args(Control):
        raise unknown("control", str(name), get_args(Control))
    return control


def _read_table(values: Any) -> dict[str, Any]:
    """A table of run settings, its names checked."""
    if not isinstance(values, Mapping):
        raise GrowrlError(f"expected a table of settings, not {values!r}")
    layer = merge(values)
    for key in layer:
        if key in LISTED_ABOVE:
            raise GrowrlError(f"{key}: a study sets it run by run. Use `{LISTED_ABOVE[key]}`")
        if key in StudySpec.model_fields:
            raise GrowrlError(f"{key}: move it to the top of the file, before any [table]")
    return layer


def read_size(value: Any) -> int | float:
    """A count of parameters, or as a float a share, which may be over 100% for growth."""
    return read_share(value) if "%" in str(value) else read_limit(value)


def _read_compression(table: Any) -> dict[str, Any]:
    if not isinstance(table, Mapping):
        raise GrowrlError(f"expected a table, as in compress.rounds = 4, not {table!r}")
    given = clean_keys(table)
    for key in given:
        if key not in COMPRESSION_KEYS:
            raise SettingError(key, "an arm has no such setting.", suggest(key, COMPRESSION_KEYS))
    with_budget: dict[str, Any] = {"target_parameters": 1} | given
    if CompressionSettings(**with_budget).several:
        raise GrowrlError("an arm has one budget of each kind. List parameters under `size`")
    return given


def _with_short_names(tables: Any) -> Any:
    if not isinstance(tables, Mapping):
        raise GrowrlError("give one table for each game, as in [game_settings.freeway]")
    return dict(zip(_distinct(tuple(map(short_name, tables))), tables.values(), strict=True))


SettingsTable = Annotated[dict[str, Any], BeforeValidator(_read_table)]
BranchFrame = Annotated[Count, Field(ge=0)]
_Shape = Annotated[str, AfterValidator(_read_scalable)]
Size = Annotated[Any, BeforeValidator(read_size)]
_Rate = Annotated[float, Field(gt=0, le=10)]
_LIST, _DISTINCT, _SOME = BeforeValidator(_as_list), AfterValidator(_distinct), Field(min_length=1)


class StudySpec(Options):
    """What sweeps and tuning share."""

    title: str | None = None
    """The report's heading (none: the file's name)."""
    games: Annotated[
        tuple[Annotated[str, AfterValidator(short_name)], ...], _LIST, _DISTINCT, _SOME
    ]
    """MinAtar games or Gymnasium ids."""
    seeds: Annotated[tuple[int, ...], seeds_from(0)] = (0, 1, 2, 3, 4)
    """A count, from seed 0 on, or a list."""
    branch_at: BranchFrame = 0
    """Runs start from the dense run's checkpoint of this frame; 0 is from scratch."""
    settings: SettingsTable = Field(default_factory=dict)
    """Settings of every run. Without their strategy, they are the dense run."""
    game_settings: Annotated[dict[str, SettingsTable], BeforeValidator(_with_short_names)] = Field(
        default_factory=dict
    )
    """Settings of one game's runs."""

    @classmethod
    def of(cls, values: Mapping[str, Any], path: Path) -> Self:
        """The study that `values`, read from `path`, describe."""
        for key in values:
            if key in LISTED_ABOVE:
                raise GrowrlError(f"{key}: a study lists them. Use `{LISTED_ABOVE[key]}`.")
            if key in Settings.model_fields:
                raise GrowrlError(f"{key}: it is a setting of the runs. Put it under [settings].")
        return cls(**{"title": path.stem, **values})

    @model_validator(mode="after")
    def _check_games(self) -> Self:
        for game in self.game_settings:
            if game not in self.games:
                hint = suggest(game, self.games)
                raise SettingError("game_settings", f"{game!r} is not in `games`.", hint)
        return self


class ArmSpec(Options):
    """One arm. In the file, its settings stand beside these keys."""

    seeds: Any = None
    """A list, or a count: that many of the study's seeds (none: all of them)."""
    branch_at: BranchFrame | None = None
    """As the study's `branch_at`, for this arm."""
    size: Annotated[tuple[Size, ...], _LIST, _DISTINCT, _SOME] | None = None
    """Its parameters, as a count or a share of each game's dense network, or a list of those."""
    compress: Annotated[dict[str, Any], BeforeValidator(_read_compression)] | None = None
    """With `strategy = "compress"`: settings of `growrl compress`, as in `compress.rounds = 4`."""
    controls: Annotated[
        tuple[Annotated[Control, BeforeValidator(_read_control)], ...], _LIST, _DISTINCT
    ] = ()
    """The controls to add."""
    settings: SettingsTable = Field(default_factory=dict)


class ScratchSpec(Options):
    """The grid from which the scratch control's network and learning rate are chosen."""

    shapes: Annotated[tuple[_Shape, ...], _LIST, _DISTINCT, _SOME] | None = None
    """Proportions, each scaled to the arm's size (none: a few of the dense network's kind)."""
    learning_rates: Annotated[tuple[_Rate, ...], _LIST, _DISTINCT, _SOME] | None = None
    """The rates (none: the dense run's, and 2 and 4 times that)."""
    stepwise: bool = False
    """Try the shapes at the first rate, and the other rates on the best shape only."""
    grid_seeds: Annotated[tuple[int, ...], seeds_from(_FIRST_GRID_SEED)] = (_FIRST_GRID_SEED,)
    """The seeds on which the choice is made: a count, from seed 1,000,000 on, or a list."""
    seeds: Any = None
    """The seeds of the chosen network: a list, or a count of the arm's (none: all of them)."""


class SweepSpec(StudySpec):
    """Games by arms by seeds."""

    arms: dict[str, ArmSpec]
    """One table for each arm."""
    baseline: str | None = None
    """The arm that ratios refer to (none: the dense one, else the first)."""
    beside: str | None = None
    """A sweep's folder. This study takes its games, seeds and settings, and its results."""
    scratch: ScratchSpec = ScratchSpec()


def read_sweep(path: Path) -> SweepSpec:
    refuse_secrets(path)
    values = read_settings(path)
    with within(path):
        if "arms" not in values and {"tune", "space"} & set(values):
            raise GrowrlError("this file describes tuning. Run it with `growrl tune`.")
        arms = values.get("arms")
        if arms is None and (near := [key for key in values if key.startswith("arm")]):
            raise GrowrlError(f"{near[0]}: no such setting. Did you mean 'arms'?")
        if not isinstance(arms, Mapping) or not arms:
            raise GrowrlError("arms: give one table for each arm, as in [arms.dense].")
        values["arms"] = {name: _read_arm(name, table) for name, table in arms.items()}
        if isinstance(beside := values.get("beside"), str):
            with within("beside"):
                values = _inherited(as_path(beside)) | values
        return SweepSpec.of(values, path)


def _inherited(folder: Path) -> dict[str, Any]:
    """What a study takes from the one in `folder`, unless it gives its own."""
    stored = StudyFolder(folder)
    baseline = stored.read_manifest().baseline
    if "beside" in read_settings(stored.source):
        raise GrowrlError(f"{folder} is itself beside another study. Name that one's folder.")
    spec = read_sweep(stored.source)
    return {"games": spec.games, "seeds": spec.seeds, "scratch": spec.scratch, "baseline": baseline}


def _read_arm(name: str, table: Any) -> ArmSpec:
    with within(f"arm {name!r}"):
        if not name.strip() or not name.isprintable():
            raise GrowrlError("a name must be one line of text. Rename it.")
        if not isinstance(table, Mapping):
            raise GrowrlError(f"expected a table, as in [arms.dense], not {table!r}.")
        settings = clean_keys(table)
        known = [*ArmSpec.model_fields, *Settings.model_fields]
        for key, value in settings.items():
            if isinstance(value, Mapping) and key not in known and key[:1].isdigit():
                raise GrowrlError(f'put a name with a dot in quotes: [arms."{name}.{key}"].')
            if key not in known and set(get_close_matches(key, known, 1)) & {*ArmSpec.model_fields}:
                raise SettingError(key, "no such setting.", suggest(key, known))
        own = {key: settings.pop(key) for key in ArmSpec.model_fields if key in settings}
        own["settings"] = merge(_read_table(own.get("settings", {})), _read_table(settings))
        if clean_key(own["settings"].get("strategy")) == "compress":
            del own["settings"]["strategy"]
            own.setdefault("compress", {})
        elif "compress" in own and "strategy" in own["settings"]:
            raise GrowrlError('strategy: with a compress table, it must be "compress".')
        of_training = [*own["settings"], *own.keys() & {"branch_at"}]
        if "compress" in own and of_training:
            cause = "a compress arm distils the dense run, and has no training of its own."
            fix = "Write the settings of its distillation as in compress.frames."
            raise SettingError(of_training[0], cause, fix)
        return ArmSpec(**own)
