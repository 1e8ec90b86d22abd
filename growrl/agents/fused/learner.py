"""The compiled Q-learner."""

import warnings
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from growrl.agents.evaluation import Act
from growrl.agents.fused.coverage import record, structure_of
from growrl.agents.fused.errors import UncoveredError
from growrl.agents.fused.lowering import mask_for
from growrl.agents.fused.packing import PackedNetwork, as_frames
from growrl.agents.learner import Learner
from growrl.agents.replay import Transitions
from growrl.agents.torch_learner import TorchLearner, greedy_action
from growrl.errors import GrowrlError
from growrl.kernels import dqn


class FusedLearner(Learner):
    """It trains a packed copy of the torch objects, or raises `UncoveredError`."""

    _structure: list[Any] | None = None

    def act(self, observation: NDArray[Any], noisy: bool = False) -> int:
        return self._packed.act(observation, noisy)

    def learn(self, batch: Transitions) -> tuple[float, NDArray[np.float32]]:
        packed, rule = self._packed, self.rule
        double_q = rule.double_q and self.target is not None
        if double_q or self.target is None:
            packed.set_noise(True)
        goals = dqn.goals(
            packed.address, *self._frames(batch.ends), batch.returns, batch.discounts, double_q
        )
        packed.set_noise(True)
        huber = rule.loss == "huber"
        return dqn.learn(
            packed.address, *self._frames(batch.starts), batch.actions, goals, batch.weights, huber
        )

    def _frames(self, slots: NDArray[np.int64]) -> tuple[NDArray[np.uint8], NDArray[np.int64]]:
        """Whole observations, and which of them are those in `slots`."""
        if self.replay.stack > 1:
            return as_frames(self.replay.observations(slots)), np.arange(len(slots))
        return self.replay.frames.view(np.uint8), slots

    def update_target(self, tau: float) -> None:
        if self.target is None:
            return
        if tau < 1:
            dqn.blend_target(self._packed.address, float(tau))
        else:
            self._packed.copy_to_target()

    def set_learning_rate(self, rate: float) -> None:
        for group in self.optimizer.param_groups:
            group["lr"] = rate
        self._packed.set_learning_rate(rate)

    def store(self) -> None:
        self._packed.store_weights()
        self._packed.store_moments(self.optimizer)

    def load(self) -> None:
        net, target, replay = self.net, self.target, self.replay
        # The kernels check no index, so no size may disagree.
        if target is not None and _sizes(target) != _sizes(net):
            raise UncoveredError("the target network differs from the online one in structure")
        if (structure := structure_of(net)) != self._structure:
            self._recording, self._structure = record(net, replay.shape, replay.dtype), structure
        capacity = self.rule.batch_size
        self._packed = PackedNetwork(self._recording, net, target, self.optimizer, capacity)
        if (action := replay.actions.max()) >= self._packed.record.values.units:
            raise GrowrlError(f"The replay holds action {action}, which the network lacks.")


class AutoLearner:
    """The compiled learner, and the torch one for as long as a plug-in has made that necessary."""

    def __init__(self, *arguments: Any) -> None:
        self._compiled, self._plain = FusedLearner(*arguments), TorchLearner(*arguments)
        self._active: Learner = self._compiled

    def load(self) -> None:
        try:
            self._compiled.load()
            self._active = self._compiled
        except UncoveredError as error:
            if self._active is self._compiled:
                line = f"The torch learner takes over from the fused one: {error.reason}."
                warnings.warn(line, stacklevel=1)
            self._active = self._plain
            self._plain.load()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._active, name)


def greedy_actor(net: nn.Module, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Act:
    """The greedy action of `net`, on the CPU: compiled, if the kernels cover it."""
    try:
        return PackedNetwork(record(net, shape, dtype), net, None, None, 1).act
    except UncoveredError:
        return partial(greedy_action, net.eval(), torch.device("cpu"))


def _sizes(net: nn.Module) -> dict[str, Any]:
    """The shape of each parameter, and its mask."""
    masks = {name: mask_for(net, name) for name, _ in net.named_parameters()}
    return {
        name: (net.get_parameter(name).shape, mask is None or mask.cpu().numpy().tobytes())
        for name, mask in masks.items()
    }
