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
from growrl.agents.learner import Learner, UpdateRule
from growrl.agents.replay import Replay
from growrl.agents.torch_learner import TorchLearner, greedy_action
from growrl.errors import GrowrlError
from growrl.kernels import dqn
from growrl.kernels.layout import Batches
from growrl.kernels.sampling import OPEN


class FusedLearner:
    """See `growrl.agents.learner.Learner`. It trains a packed copy of the torch objects."""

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
        if replay.stack > 1:
            raise GrowrlError(
                "The fused backend cannot read stacked frames. Use the torch backend."
            )
        size = rule.batch_size
        self._batches = Batches(
            frames=replay.frames.view(np.uint8),
            actions=replay.actions,
            rewards=replay.rewards,
            flags=replay.flags,
            slots=len(replay.flags),
            size=size,
            n_step=rule.n_step,
            gamma=rule.gamma,
            double_q=rule.double_q and target is not None,
            huber=rule.loss == "huber",
            starts=np.zeros(size, np.int64),
            ends=np.zeros(size, np.int64),
            returns=np.zeros(size, np.float32),
            discounts=np.zeros(size, np.float32),
        )
        self.load()

    def act(self, observation: NDArray[Any]) -> int:
        self._staged[...] = observation
        return dqn.act(self._address)

    def update(self) -> float:
        replay = self.replay
        if replay.flags[replay.newest - 1] == OPEN and not replay.flags.any():
            raise GrowrlError("The replay holds no transition yet. Add one before sampling.")
        replay.draws += 1
        return dqn.update(
            self._address, self._batches.address, replay.filled, replay.seed, replay.draws - 1
        )

    def update_target(self, tau: float) -> None:
        if self.target is None:
            return
        if tau < 1:
            dqn.blend_target(self._address, float(tau))
        else:
            self._packed.target[:] = self._packed.online

    def set_learning_rate(self, rate: float) -> None:
        self._packed.set_learning_rate(rate)

    def store(self) -> None:
        self._packed.store()

    def load(self) -> None:
        shape, dtype = self.replay.shape, self.replay.dtype
        self._packed = PackedNetwork(
            self.net, self.target, self.optimizer, shape, dtype, self.rule.batch_size
        )
        if (action := self.replay.actions.max()) >= self._packed.record.actions:
            raise GrowrlError(f"The replay holds action {action}, which the network lacks.")
        self._address, self._staged = self._packed.record.address, self._packed.staged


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
    packed = PackedNetwork(net, None, optimizer, shape, dtype, 1)

    def act(observation: NDArray[Any]) -> int:
        packed.staged[...] = observation
        return dqn.act(packed.record.address)

    return act
