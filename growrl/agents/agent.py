"""What a run asks of an agent, whichever algorithm it learns by."""

from contextlib import AbstractContextManager
from typing import Any, Protocol

from numpy.typing import NDArray

from growrl.agents.episodes import Episode


class DivergedError(ArithmeticError):
    """The loss or a weight is no longer a finite number."""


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
