"""Holding parameters still, bit for bit, under any optimizer.

A zero gradient is not enough, since momentum and weight decay go on. A tensor that is held whole
gets no gradient at all, so optimizers skip it. Held slices, and their moments, are written back
after each step.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from growrl.surgery.analysis.state import is_wrapped, wrapping_of
from growrl.surgery.transaction.moments import parts_of

Holds = Mapping[str, Tensor | None]
"""By parameter name, True at the held elements; or None if all are held."""


def holds_of(net: nn.Module) -> Holds:
    """What is held in `net` now."""
    held = wrapping_of(net).held if is_wrapped(net) else {}
    return {name: held[p] for name, p in net.named_parameters() if p in held}


def held_elements(net: nn.Module) -> dict[str, Tensor]:
    """For each parameter that is held in part, True at the held elements.

    A parameter that is held whole is not listed: its `requires_grad` is False.
    """
    return {name: where for name, where in holds_of(net).items() if where is not None}


def is_frozen(net: nn.Module, parameter: nn.Parameter) -> bool:
    """Whether the user, and not a growth phase, keeps this parameter from training."""
    return not parameter.requires_grad and parameter not in wrapping_of(net).held


class Freezer:
    """Applies and lifts the holds on one network, its optimizer and those that it wraps."""

    def __init__(self, net: nn.Module, optimizer: Optimizer | None) -> None:
        self._net = net
        self._optimizer = optimizer
        self._handles: list[RemovableHandle] = []
        self._before_step: dict[Optimizer, list[tuple[Tensor, Tensor, Tensor]]] = {}

    def apply(self, holds: Holds) -> None:
        """Hold exactly these elements. Frozen parameters stay the user's."""
        self.lift()
        held = wrapping_of(self._net).held
        for name, parameter in self._net.named_parameters():
            if name not in holds or not parameter.requires_grad:
                continue
            where = holds[name]
            if where is None or where.all():
                held[parameter] = None
                parameter.requires_grad, parameter.grad = False, None
            elif where.any():
                held[parameter] = where = where.to(parameter.device)
                self._handles.append(parameter.register_hook(partial(_without, where)))
        # If all that was growing has been pruned, a backward pass would fail.
        if not any(parameter.requires_grad for parameter in self._net.parameters()):
            self.lift()
        for optimizer in parts_of(self._optimizer) if held and self._optimizer else ():
            # A wrapper that has skipped `Optimizer.__init__` takes no hooks.
            if "_optimizer_step_pre_hooks" in vars(optimizer):
                self._handles.append(optimizer.register_step_pre_hook(self._save))
                self._handles.append(optimizer.register_step_post_hook(self._write_back))

    def lift(self) -> Holds:
        """Let everything train again, and return what was held."""
        holds, held = holds_of(self._net), wrapping_of(self._net).held
        for parameter in held:
            parameter.requires_grad = True
        held.clear()
        while self._handles:
            self._handles.pop().remove()
        return holds

    def _save(self, optimizer: Optimizer, *_: Any) -> None:
        held = wrapping_of(self._net).held
        for parameter, where in held.items():
            # An actor-critic loop switches `requires_grad` off and on for whole networks.
            if where is None:
                parameter.requires_grad, parameter.grad = False, None
        self._before_step[optimizer] = [
            (tensor, where.to(tensor.device), tensor.detach().clone())
            for parameter, where in held.items()
            if where is not None
            for tensor in (parameter, *optimizer.state.get(parameter, {}).values())
            if isinstance(tensor, Tensor) and tensor.shape == where.shape
        ]

    def _write_back(self, optimizer: Optimizer, *_: Any) -> None:
        with torch.no_grad():
            for tensor, where, before in self._before_step.pop(optimizer, ()):
                torch.where(where, before, tensor, out=tensor)


def _without(held: Tensor, gradient: Tensor) -> Tensor:
    """Held elements must not count towards a clipped norm."""
    return gradient.masked_fill(held.to(gradient.device), 0)
