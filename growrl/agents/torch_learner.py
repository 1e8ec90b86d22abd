"""The learner in plain PyTorch: the definition of right, for any network and device."""

from typing import Any

import torch
from numpy.typing import NDArray
from torch import nn
from torch.nn import functional

from growrl.agents.learner import UpdateRule
from growrl.agents.replay import Batch, Replay

_LOSSES = {"huber": functional.huber_loss, "mse": functional.mse_loss}


def td_loss(
    net: nn.Module, target: nn.Module | None, batch: Batch, rule: UpdateRule
) -> torch.Tensor:
    """The scalar temporal-difference loss. Without a target, `net` gives the next values too."""
    with torch.no_grad():
        next_values = (net if target is None else target)(batch.next_inputs)  # (batch, actions)
        if rule.double_q and target is not None:
            chosen = net(batch.next_inputs).argmax(1, keepdim=True)
            best = next_values.gather(1, chosen).squeeze(1)
        else:
            best = next_values.amax(1)
        targets = batch.returns + batch.discounts * best
    values = net(batch.inputs).gather(1, batch.actions.unsqueeze(1)).squeeze(1)
    return _LOSSES[rule.loss](values, targets.to(values.dtype))


def greedy_action(net: nn.Module, device: torch.device, observation: NDArray[Any]) -> int:
    with torch.no_grad():
        return int(net(torch.as_tensor(observation[None], device=device)).argmax())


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

    def update(self) -> float:
        rule = self.rule
        self._set_training(True)
        batch = self.replay.sample(rule.batch_size, rule.n_step, rule.gamma, self.device)
        loss = td_loss(self.net, self.target, batch, rule)
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        return loss.item()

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

    def _set_training(self, training: bool) -> None:
        if self.net.training != training:
            self.net.train(training)
