"""How a run tells its caller what is happening, and hears that it should stop."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from growrl.runs.settings import Settings


@dataclass(frozen=True)
class Progress:
    frame: int
    frames: int
    phase: str
    parameters: int
    training_return: float | None  # smoothed
    validation_return: float | None  # the latest


class Observer:
    """Ignores everything. Override what you want to hear."""

    def started(self, folder: Path, settings: Settings, backend: str, reason: str) -> None:
        """Training starts or resumes, on `backend` for `reason`."""

    def progressed(self, progress: Progress) -> None:
        """Called about every hundred frames."""

    def validated(self, row: Mapping[str, Any]) -> None:
        """A row was added to validations.csv."""

    def decided(self, event: Mapping[str, Any]) -> None:
        """A line was added to events.jsonl."""

    def testing(self, episodes: int) -> None:
        """Training is over, and the exported policy is about to play its test episodes."""

    def notice(self, message: str) -> None:
        """Something that the user should know."""

    def should_stop(self) -> bool:
        """True makes the run write a checkpoint and raise `InterruptedWorkError`."""
        return False
