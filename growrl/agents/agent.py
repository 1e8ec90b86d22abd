"""What a run asks of an agent, whichever algorithm it learns by."""

import math
from abc import ABC, abstractmethod
from contextlib import AbstractContextManager
from typing import Any

from numpy.typing import NDArray

from growrl.agents.episodes import Episode


class DivergedError(ArithmeticError):
    """The loss or a weight is no longer a finite number."""


class Agent(ABC):
    """Its results depend on its seed alone, not on where `advance` stops or state is saved."""

    frame = episodes = updates = 0
    _loss_sum, _loss_count = 0.0, 0  # since the statistics were last taken

    @abstractmethod
    def advance(self, frame: int, episode: int | None = None) -> list[Episode]:
        """Train until `frame`, or until `episode` episodes have ended. Returns those that did."""

    @abstractmethod
    def act(self, observation: NDArray[Any]) -> int:
        """The greedy action."""

    def twin_act(self, observation: NDArray[Any]) -> int:
        """The greedy action of the tracker's twin, in an agent that can train one."""
        raise NotImplementedError

    @abstractmethod
    def paused(self) -> AbstractContextManager[None]:
        """A block in which the torch networks and optimizer are current, and may be changed."""

    @abstractmethod
    def take_statistics(self) -> dict[str, float]:
        """Figures by TensorBoard tag, such as the mean loss since the last call."""

    @abstractmethod
    def close(self) -> None:
        """Close the environments."""

    def state_dict(self) -> dict[str, Any]:
        """All but the networks and the optimizer, which the tracker saves."""
        counts = self.frame, self.episodes, self.updates
        return {"counts": counts, "loss": (self._loss_sum, self._loss_count)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.frame, self.episodes, self.updates = state["counts"]
        self._loss_sum, self._loss_count = state["loss"]

    def _count_update(self, loss: float) -> None:
        if not math.isfinite(loss):
            raise DivergedError(f"The loss became {loss} at frame {self.frame:,}")
        self.updates += 1
        self._loss_sum += loss
        self._loss_count += 1

    def _take_loss(self, tag: str) -> dict[str, float]:
        figures = {tag: self._loss_sum / self._loss_count} if self._loss_count else {}
        self._loss_sum, self._loss_count = 0.0, 0
        return figures
