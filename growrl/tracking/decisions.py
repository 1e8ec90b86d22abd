"""What the tracker reports after a validation."""

from dataclasses import asdict, dataclass, field
from typing import Any, Literal

PhaseName = Literal["normal", "growth"]
Kind = Literal["restructure", "switch", "keep", "undecided", "rollback", "skip", "complete"]


@dataclass(frozen=True)
class Decision:
    """One thing that the tracker did, and why. `phase` and `parameters` are those after it."""

    kind: Kind
    step: str | None
    reason: str
    validation: int
    phase: PhaseName
    parameters: int
    details: dict[str, Any] = field(default_factory=dict, hash=False)
    """What an operation reported, such as the units removed; a verdict's difference and margin."""

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    def __str__(self) -> str:
        what = f"{self.kind} ({self.step})" if self.step else self.kind
        return f"validation {self.validation}, {what}: {self.reason}"


@dataclass(frozen=True)
class Row:
    """One validation. `phase` and `parameters` are those of the network that made the score."""

    validation: int
    score: float
    standard_error: float | None
    phase: PhaseName
    parameters: int
    twin_score: float | None = None


@dataclass(frozen=True)
class Event:
    """The outcome of one validation."""

    restructured: bool
    """Which parameters exist or train has changed."""
    complete: bool
    """The plan has no more steps. Training may go on."""
    decisions: tuple[Decision, ...]
