"""The record of an operation: where each element of each tensor came from.

Followers, optimizer moments and held elements all follow the network by replaying this record.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from growrl.surgery.analysis.layouts import named_tensors
from growrl.surgery.transaction.structure import replace_tensor

Move = Callable[[Tensor], Tensor]
"""Moves a tensor's surviving elements to their new places, and leaves zeros in all others."""


@dataclass(frozen=True)
class Origin:
    """The tensor, by its name before the operation, that a tensor came from, and how."""

    source: str
    shape: torch.Size
    steps: tuple[Move, ...] = ()

    def carry(self, old: Tensor) -> Tensor:
        """`old`, shaped like the source, rearranged as the source was."""
        for step in self.steps:
            old = step(old)
        return old

    def new_elements(self, device: torch.device) -> Tensor:
        """True where no old element landed."""
        return ~self.carry(torch.ones(self.shape, dtype=torch.bool, device=device))


@dataclass(frozen=True)
class Change:
    """What an operation did. It did nothing if `layers` is empty."""

    operation: str
    layers: tuple[str, ...]
    parameters_before: int
    parameters_after: int
    details: Mapping[str, Any]
    new: Mapping[str, Tensor] = field(repr=False, compare=False)
    """For each parameter with new or restarted elements, True at those elements."""

    @property
    def summary(self) -> str:
        """One line for a log."""
        names = [name or "the network" for name in self.layers]
        return (
            f"{self.operation} on {', '.join(names) or 'no layer'}: "
            f"{self.parameters_before:,} to {self.parameters_after:,} parameters"
        )

    def to_json(self) -> dict[str, Any]:
        """Everything but `new`, as plain data."""
        fields = {key: value for key, value in vars(self).items() if key != "new"}
        return fields | {"layers": list(self.layers), "details": dict(self.details)}


class Edit:
    """Changes a network's tensors and keeps their origins. A tensor without one is wholly new."""

    def __init__(self, net: nn.Module, generator: torch.Generator | None = None) -> None:
        self.net = net
        self.generator = generator or torch.Generator()
        self.layers: list[str] = []
        self.details: dict[str, Any] = {}
        self.parts: list[Change] = []
        """The operations that ran inside this one, as those of a plan's step do."""
        self.names = {tensor: name for name, tensor in named_tensors(net).items()}
        """The tensors that the network had at the start."""
        self._origins = {tensor: Origin(name, tensor.shape) for tensor, name in self.names.items()}

    def rearrange(self, module: nn.Module, key: str, step: Move) -> Tensor:
        """Replace the tensor `module.key` by `step` of it, and return the new one."""
        old = getattr(module, key)
        new = replace_tensor(module, key, step(old.detach()))
        if origin := self._origins.pop(old, None):
            self._origins[new] = replace(origin, steps=(*origin.steps, step))
        return new

    def overwrite(self, tensor: Tensor, where: Tensor, values: Tensor | float) -> None:
        """Restart the elements at `where` (which broadcasts) with `values`, in place."""
        tensor.copy_(torch.where(where, values, tensor))
        if origin := self._origins.get(tensor):
            steps = (*origin.steps, lambda old: old.masked_fill(where.to(old.device), 0))
            self._origins[tensor] = replace(origin, steps=steps)

    def forget_origins(self) -> None:
        """Count every tensor as wholly new."""
        self._origins.clear()

    def include(self, change: Change, before: Mapping[str, Origin], inner: "Edit") -> None:
        """Take on an `inner` edit, which began when this one's origins were `before`."""
        self._origins = {
            tensor: replace(first, steps=(*first.steps, *origin.steps))
            for tensor, origin in inner._origins.items()
            if (first := before.get(origin.source))
        }
        self.layers += change.layers
        self.parts.append(change)

    def origins(self) -> dict[str, Origin]:
        """The origin of every tensor that has one, by its present name."""
        tensors = named_tensors(self.net)
        known = {name: self._origins[t] for name, t in tensors.items() if t in self._origins}
        # Assigning to `.data` gives a tensor another shape behind the record's back.
        return {name: o for name, o in known.items() if o.steps or o.shape == tensors[name].shape}

    def new_elements(self) -> dict[str, Tensor]:
        """For each parameter with new elements, True at those elements."""
        origins, found = self.origins(), {}
        for name, parameter in self.net.named_parameters():
            if (origin := origins.get(name)) is None:
                found[name] = torch.ones_like(parameter, dtype=torch.bool)
            elif origin.steps and (new := origin.new_elements(parameter.device)).any():
                found[name] = new
        return found
