"""Optimizers that wrap others, in the two styles that libraries use."""

import torch
from torch import optim


class Pair(optim.Optimizer):
    """Adam for the matrices and SGD for the rest. Its `state` is only a view of theirs."""

    def __init__(self, params):
        self.parts = {
            "matrices": optim.AdamW([p for p in params if p.ndim > 1], 0.01),
            "rest": optim.SGD([p for p in params if p.ndim <= 1], 0.01, momentum=0.9),
        }
        super().__init__([g for part in self.parts.values() for g in part.param_groups], {})

    @property
    def state(self):
        return {p: state for part in self.parts.values() for p, state in part.state.items()}

    @state.setter
    def state(self, _):
        pass

    def step(self):
        for part in self.parts.values():
            part.step()


class Lookahead(optim.Optimizer):
    """It has state and a counter of its own, and skips `Optimizer.__init__`."""

    def __init__(self, base):
        self.base, self.param_groups, self.state, self.steps = base, base.param_groups, {}, 0

    def zero_grad(self):
        self.base.zero_grad()

    @torch.no_grad()
    def step(self):
        self.base.step()
        self.steps += 1
        for p in (p for group in self.param_groups for p in group["params"] if p.grad is not None):
            slow = self.state.setdefault(p, {"slow": p.detach().clone()})["slow"]
            if self.steps % 3 == 0:
                p.copy_(slow.lerp_(p, 0.5))
