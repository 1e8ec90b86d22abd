"""The compiled Q-learner."""

import warnings
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from growrl.agents.evaluation import Act
from growrl.agents.fused.coverage import skip_reason
from growrl.agents.fused.packing import PackedNetwork
from growrl.agents.learner import Learner
from growrl.agents.replay import Transitions
from growrl.agents.torch_learner import TorchLearner, greedy_action
from growrl.errors import GrowrlError
from growrl.kernels import dqn


class FusedLearner(Learner):
    """It trains a packed copy of the torch objects."""

    def act(self, observation: NDArray[Any], noisy: bool = False) -> int:
        return self._packed.act(observation)

    def learn(self, batch: Transitions) -> tuple[float, NDArray[np.float32]]:
        frames, rule = self.replay.frames.view(np.uint8), self.rule
        double_q, huber = rule.double_q and self.target is not None, rule.loss == "huber"
        return dqn.update(self._packed.record.address, frames, tuple(batch), double_q, huber)

    def update_target(self, tau: float) -> None:
        if self.target is None:
            return
        if tau < 1:
            dqn.blend_target(self._packed.record.address, float(tau))
        else:
            self._packed.target[:] = self._packed.online

    def set_learning_rate(self, rate: float) -> None:
        self._packed.set_learning_rate(rate)

    def store(self) -> None:
        self._packed.store()

    def load(self) -> None:
        if self.replay.stack > 1:
            raise GrowrlError("The fused backend cannot read stacked frames. Use the torch one.")
        shape, dtype = self.replay.shape, self.replay.dtype
        self._packed = PackedNetwork(
            self.net, self.target, self.optimizer, shape, dtype, self.rule.batch_size
        )
        if (action := self.replay.actions.max()) >= self._packed.record.actions:
            raise GrowrlError(f"The replay holds action {action}, which the network lacks.")


class AutoLearner:
    """The compiled learner, and the torch one for as long as a plug-in has made that necessary."""

    def __init__(self, *arguments: Any) -> None:
        self._compiled, self._plain = FusedLearner(*arguments), TorchLearner(*arguments)
        self._active: Learner = self._compiled

    def load(self) -> None:
        own = self._compiled
        reason = skip_reason(own.net, own.optimizer, own.replay.dtype, "cpu")
        if reason and self._active is own:
            warnings.warn(
                f"The torch learner takes over from the fused one: {reason}.", stacklevel=1
            )
        self._active = self._plain if reason else own
        self._active.load()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._active, name)


def greedy_actor(net: nn.Module, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Act:
    """The greedy action of `net`, on the CPU: compiled, if the kernels cover it."""
    optimizer = torch.optim.Adam(net.parameters())
    if skip_reason(net, optimizer, dtype, "cpu"):
        return partial(greedy_action, net.eval(), torch.device("cpu"))
    return PackedNetwork(net, None, optimizer, shape, dtype, 1).act
