"""The twin: an unchanged copy of the network, which learns on beside a step that is on trial."""

import copy
from typing import Any, NamedTuple

from torch import nn
from torch.optim import Optimizer

from growrl import surgery
from growrl.tracking.rates import LearningRates


class Learner(NamedTuple):
    """A network that the loop has to train, with its own followers and optimizer."""

    net: nn.Module
    followers: tuple[nn.Module, ...]
    optimizer: Optimizer


class Twin:
    """A copy of all that learns: the network, its followers, the optimizer and the scheduler."""

    def __init__(self, state: surgery.TrainState, rates: LearningRates) -> None:
        net, *followers = map(surgery.copy_of, (state.net, *state.followers))
        # The caller's factory cannot build this optimizer, since it may name the original's layers.
        optimizer = object.__new__(type(state.optimizer))
        copies: dict[int, Any] = {id(state.net): net, id(state.optimizer): optimizer}
        copies |= zip(map(id, state.net.parameters()), net.parameters(), strict=True)
        for key, value in vars(state.optimizer).items():
            # Hooks, and the wrapper that a scheduler puts around `step`, belong to the original.
            if key.endswith("_hooks"):
                vars(optimizer)[key] = type(value)()
            elif key != "step":
                vars(optimizer)[key] = copy.deepcopy(value, copies)
        self.state = surgery.TrainState(net, lambda _: optimizer, followers)
        self.rates = rates.copy_for(optimizer, copy.deepcopy(rates.scheduler, copies))
        self.learner = Learner(net, tuple(followers), optimizer)
