"""The JSON files of a study folder. They hold all that a report needs, and no weights."""

import json
from pathlib import Path
from typing import Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict

from growrl.errors import DamagedFileError, newer_format
from growrl.files import write_atomically
from growrl.upgrades.studies import upgrade_result

FORMAT = 1

SomeRecord = TypeVar("SomeRecord", bound="Versioned")


class Record(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)


class Versioned(Record):
    format: int = FORMAT


class Summary(Record):
    """A run's summary.json. Its other entries are kept as they are."""

    model_config = ConfigDict(extra="allow")

    frames: int
    parameters: int
    macs: int
    policy_bytes: int
    test_episodes: int
    test_return_mean: float
    test_return_sem: float | None
    branched_at: int | None = None
    validation_frames: int = 0
    processor: str | None = None
    versions: dict[str, str] = {}
    seconds: dict[str, float] = {}
    compression_pace: float | None = None
    """The seconds of one of the teacher's validation frames, on the machine that compressed it."""

    @property
    def training_time(self) -> float:
        """The seconds that it took to get the policy, with validation and restructuring."""
        return sum(seconds for kind, seconds in self.seconds.items() if kind != "checkpoints")


class Result(Versioned):
    """results/KEY.json: one finished run."""

    root: str
    """Equal for runs that share a checkpoint."""
    settings: dict[str, Any]
    """Under `code` they have a digest of each of the user's modules that they name or use."""
    summary: Summary
    validation_return: float
    """The exported policy's return on validation episodes of its own. Choices use this alone."""
    curve: list[tuple[int, float]]
    """Frame and validation return, averaged down to a few dozen points."""
    marks: list[tuple[int, str]]
    """Frame and name of each restructuring and rollback."""
    growth: list[str]
    """The names in `marks` that are growth."""
    defaults: int | None = None
    """The edition of the defaults that its study began with."""
    policy_digest: str | None = None
    """A hash of the policy file, which shows when two trials were the same run."""


class ArmRecord(Record):
    name: str
    definition: dict[str, str]
    """By game, a digest of its settings and code, but for the seed."""
    controls: dict[str, str] = {}
    """By kind of control, the name of the arm that serves as it."""
    method: str | None = None
    """The name that it shares with the same arm at other sizes. They are one line in a figure."""


class Entry(Record):
    """One cell of games by arms by seeds."""

    arm: str
    game: str
    seed: int
    key: str | None = None
    """None while its settings wait for the result of another run."""
    error: str | None = None


class GridPoint(Record):
    """One point of a scratch control's grid."""

    arm: str
    game: str
    network: str
    learning_rate: float
    validation_return: float | None
    chosen: bool = False


class TrialRecord(Record):
    number: int
    state: Literal["complete", "pruned", "failed", "interrupted", "running", "waiting"]
    settings: dict[str, Any]
    score: float | None = None
    parameters: float | None = None
    error: str | None = None
    repeats: int | None = None
    """The earlier trial that had the very same runs."""


class Tuning(Record):
    objective: str
    measure: str
    """What a trial's score is, in words."""
    seeds: list[int]
    trials: list[TrialRecord]
    importances: dict[str, float]
    winners: list[int]

    @property
    def distinct_trials(self) -> list[TrialRecord]:
        """The trials that were scored, without those that only repeated an earlier one."""
        return [t for t in self.trials if t.state in ("complete", "pruned") and t.repeats is None]


class Manifest(Versioned):
    """study.json: which runs make up the study as its file last stood."""

    title: str
    baseline: str
    arms: list[ArmRecord]
    runs: list[Entry]
    grid: list[GridPoint] = []
    tuning: Tuning | None = None
    beside: bool = False
    """The study is reported together with the one that results/beside/ has a copy of."""


def write_record(path: Path, record: Versioned) -> None:
    """One top-level key or list item a line: small, and readable in a diff."""
    lines = []
    for key, value in record.model_dump(mode="json").items():
        text = json.dumps(value)
        if isinstance(value, list) and value and isinstance(value[0], dict):
            text = "[\n  " + ",\n  ".join(map(json.dumps, value)) + "\n ]"
        lines.append(f' "{key}": {text}')
    write_atomically(path, ("{\n" + ",\n".join(lines) + "\n}\n").encode())


def read_record(path: Path, kind: type[SomeRecord]) -> SomeRecord:
    try:
        values = json.loads(path.read_bytes())
        if values["format"] <= FORMAT:
            return kind.model_validate(upgrade_result(values) if kind is Result else values)
    except (ValueError, KeyError, TypeError, RecursionError):
        raise DamagedFileError(
            f"{path} is damaged. Restore it, or run the study again to write it anew."
        ) from None
    raise newer_format(path, values["format"], FORMAT)
