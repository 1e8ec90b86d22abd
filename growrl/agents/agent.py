"""What a run asks of an agent, whichever algorithm it learns by."""

import math
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol

from numpy.typing import NDArray

from growrl.agents.episodes import Episode


class DivergedError(ArithmeticError):
    """The loss or a weight is no longer a finite number."""


@dataclass
class LossMeter:
    """The mean of the losses since it was last taken. Refuses one that is not finite."""

    total: float = 0.0
    count: int = 0

    def add(self, loss: float, frame: int) -> None:
        if not math.isfinite(loss):
            raise DivergedError(f"The loss became {loss} at frame {frame:,}")
        self.total += loss
        self.count += 1

    def take(self, tag: str) -> dict[str, float]:
        figures = {tag: self.total / self.count} if self.count else {}
        self.total, self.count = 0.0, 0
        return figures


class Agent(Protocol):
    """Its results depend on its seed alone, not on where `advance` stops or state is saved."""

    frame: int
    episodes: int
    updates: int

    def advance(self, frame: int, episode: int | None = None) -> list[Episode]:
        """Train until `frame`, or until `episode` episodes have ended. Returns those that did."""

    def act(self, observation: NDArray[Any]) -> int:
        """The greedy action."""

    def paused(self) -> AbstractContextManager[None]:
        """A block in which the torch networks and optimizer are current, and may be changed."""

    def take_statistics(self) -> dict[str, float]:
        """Figures by TensorBoard tag, such as the mean loss since the last call."""

    def state_dict(self) -> dict[str, Any]:
        """All but the networks and the optimizer, which the tracker saves."""

    def load_state_dict(self, state: dict[str, Any]) -> None: ...

    def close(self) -> None:
        """Close the environments."""
