"""What the DQN loop asks of a learner, whichever way it computes."""

from dataclasses import dataclass
from typing import Any, Literal, Protocol

from numpy.typing import NDArray


@dataclass(frozen=True)
class UpdateRule:
    """The Q-learning update. The loss is a mean over the batch; Huber's threshold is 1."""

    batch_size: int = 32
    gamma: float = 0.99
    n_step: int = 1
    double_q: bool = False
    loss: Literal["huber", "mse"] = "huber"


class Learner(Protocol):
    """Built from `(net, target, optimizer, replay, rule)`; `target` is None to go without one.

    A learner may work on its own copy of the weights and moments. Call `store` before reading the
    torch objects, and `load` after changing them. Neither call alters what the learner computes.
    """

    def act(self, observation: NDArray[Any]) -> int:
        """The greedy action for one observation."""

    def update(self) -> float:
        """Sample a batch, take one optimizer step, and return the loss before the step."""

    def update_target(self, tau: float) -> None:
        """Move the target network a share `tau` of the way to the online one; 1 copies it."""

    def set_learning_rate(self, rate: float) -> None:
        """Use `rate` from now on, and write it to the optimizer's parameter groups."""

    def store(self) -> None:
        """Bring the torch networks and the optimizer's state up to date."""

    def load(self) -> None:
        """Take over the torch networks and optimizer as they are now, structure included."""
