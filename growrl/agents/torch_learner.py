"""The learner in plain PyTorch: the definition of right, for any network and device."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from numpy.typing import NDArray
from torch import nn
from torch.nn import functional

from growrl.agents.learner import UpdateRule
from growrl.agents.replay import Batch, Replay
from growrl.surgery.analysis.calling import action_values

LOSSES: dict[str, Callable[..., torch.Tensor]] = {
    "huber": functional.huber_loss,
    "mse": functional.mse_loss,
}


def td_loss(
    net: nn.Module, target: nn.Module | None, batch: Batch, rule: UpdateRule
) -> torch.Tensor:
    """The scalar temporal-difference loss."""
    return LOSSES[rule.loss](*values_and_targets(net, target, batch, rule))


def values_and_targets(
    net: nn.Module, target: nn.Module | None, batch: Batch, rule: UpdateRule
) -> tuple[torch.Tensor, torch.Tensor]:
    """Both are (batch,). Without a `target`, `net` gives the next states' values too."""
    with torch.no_grad():
        next_values = _values(net if target is None else target, batch.next_inputs)
        if rule.double_q and target is not None:
            chosen = _values(net, batch.next_inputs).argmax(1, keepdim=True)
            best = next_values.gather(1, chosen).squeeze(1)
        else:
            best = next_values.amax(1)
        targets = batch.returns + batch.discounts * best
    values = _values(net, batch.inputs).gather(1, batch.actions.unsqueeze(1)).squeeze(1)
    return values, targets.to(values.dtype)


def greedy_action(net: nn.Module, device: torch.device, observation: NDArray[Any]) -> int:
    """The action of the highest value."""
    with torch.no_grad():
        return int(_values(net, torch.as_tensor(observation[None], device=device)).argmax())


def _values(net: nn.Module, inputs: torch.Tensor) -> torch.Tensor:
    return action_values(net, net(inputs))  # (batch, actions)


class TorchLearner:
    """See `growrl.agents.learner.Learner`. It works on the torch objects themselves."""

    def __init__(
        self,
        net: nn.Module,
        target: nn.Module | None,
        optimizer: torch.optim.Optimizer,
        replay: Replay,
        rule: UpdateRule,
    ) -> None:
        self.net, self.target, self.optimizer = net, target, optimizer
        self.replay, self.rule = replay, rule
        self.device = next(net.parameters()).device
        self.load()

    def act(self, observation: NDArray[Any]) -> int:
        self._set_training(False)
        return greedy_action(self.net, self.device, observation)

    def act_with_noise(self, observation: NDArray[Any]) -> int:
        """The greedy action in train mode, in which noisy layers explore."""
        self._set_training(True)
        return greedy_action(self.net, self.device, observation)

    def update(self) -> float:
        rule = self.rule
        return self._learn(
            self.replay.sample(rule.batch_size, rule.n_step, rule.gamma, self.device)
        )

    def sweep(self, passes: int) -> Iterator[float]:
        """Learn from every transition in the replay `passes` times. Yields each batch's loss."""
        rule = self.rule
        for _ in range(passes):
            slots = self.replay.shuffled()
            for first in range(0, len(slots), rule.batch_size):
                starts = slots[first : first + rule.batch_size]
                yield self._learn(self.replay.gather(starts, rule.n_step, rule.gamma, self.device))

    def update_target(self, tau: float) -> None:
        for mine, theirs in self._pairs:
            if tau < 1 and mine.is_floating_point():
                mine.lerp_(theirs, tau)
            else:
                mine.copy_(theirs)

    def set_learning_rate(self, rate: float) -> None:
        for group in self.optimizer.param_groups:
            group["lr"] = rate

    def store(self) -> None:
        # What runs next sees one mode, whether the last call acted or learned.
        self._set_training(True)

    def load(self) -> None:
        self._pairs: list[tuple[torch.Tensor, torch.Tensor]] = []
        if self.target is not None:
            online = self.net.state_dict()
            self._pairs = [(mine, online[name]) for name, mine in self.target.state_dict().items()]

    def _learn(self, batch: Batch) -> float:
        self._set_training(True)
        return self._descend(td_loss(self.net, self.target, batch, self.rule))

    def _descend(self, loss: torch.Tensor) -> float:
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        return loss.item()

    def _set_training(self, training: bool) -> None:
        if self.net.training != training:
            self.net.train(training)
