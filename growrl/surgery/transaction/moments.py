"""Carrying an optimizer's state across a change of the parameters that it trains."""

from collections.abc import Callable, Mapping
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from growrl.errors import GrowrlError
from growrl.surgery.analysis.calling import map_tensors
from growrl.surgery.analysis.state import remember_tables
from growrl.surgery.transaction.edits import Origin

OptimizerFactory = Callable[[list[nn.Parameter]], Optimizer]
States = Mapping[str, Mapping[str, Any]]

_FIRST_MOMENTS = ("exp_avg", "momentum_buffer", "grad_avg", "prev")
_WEIGHT_AVERAGES = ("ax",)


def checked_factory(factory: OptimizerFactory) -> OptimizerFactory:
    if not callable(factory):
        raise GrowrlError(
            "optimizer must be a function of the parameters, since they change: "
            "optimizer=lambda params: torch.optim.Adam(params)."
        )
    return factory


class OptimizerKeeper:
    """Keeps one optimizer object over a network's live parameters, by calling `factory` again."""

    def __init__(self, factory: OptimizerFactory, net: nn.Module) -> None:
        self._factory, self._net = checked_factory(factory), net
        self.optimizer = self._build()

    def states(self) -> States:
        """The optimizer's state, by the name of the parameter. Nothing is copied."""
        names, states = self._names(), self.optimizer.state
        return {names[p]: state for p, state in states.items() if p in names and state}

    def refill(self, states: States) -> None:
        """Call the factory again, and move its groups, with `states`, into the same optimizer."""
        fresh = self._build()
        if fresh is self.optimizer or type(fresh) is not type(self.optimizer):
            raise GrowrlError(
                "The optimizer function must build a new optimizer of one type each time."
            )
        # Hooks, and the wrapper that a scheduler puts around `step`, are the caller's.
        kept = {key for key in vars(fresh) if "hook" in key or key == "step"}
        vars(self.optimizer).update({k: v for k, v in vars(fresh).items() if k not in kept})
        for parameter, name in self._names().items():
            if name in states:
                self.optimizer.state[parameter] = dict(states[name])

    def await_change(self) -> Callable[[Mapping[str, Origin]], None]:
        """A function that brings the optimizer into line with the edit that is about to be made."""
        states, before = self.states(), set(self._net.parameters())
        trained_all = {p for p in before if p.requires_grad} <= self._names().keys()

        def follow(origins: Mapping[str, Origin]) -> None:
            self.refill(_carried(states, origins, self._net))
            trained, live = set(self._names()), dict(self._net.named_parameters())
            missing = [name for name, p in live.items() if p.requires_grad and p not in trained]
            if trained_all and missing:
                fault = f"leaves out {missing[0]!r}"
            elif (trained & before).difference(live.values()):
                fault = "gives parameters that the network no longer has"
            else:
                return
            raise GrowrlError(
                f"After this change the optimizer function {fault}. Build the optimizer from the "
                "function's argument, or from a fresh call of parameters() on each part."
            )

        return follow

    def remember(self) -> Callable[[], None]:
        """A function that puts the optimizer back as it is now, provided that it takes no step."""
        return remember_tables([vars(self.optimizer), *self.optimizer.param_groups])

    def capture(self) -> Any:
        """The optimizer's state and the settings of its groups, copied to the CPU."""
        optimizer = self.optimizer
        groups = [{k: v for k, v in g.items() if k != "params"} for g in optimizer.param_groups]
        tree = {"type": type(optimizer).__name__, "groups": groups, "states": self.states()}
        return map_tensors(lambda t: t.detach().to("cpu", copy=True), tree)

    def reinstate(self, captured: Mapping[str, Any] | None) -> None:
        """Put the optimizer into the captured state, over the network's present parameters."""
        self.refill({})
        if captured is None:
            return
        saved, packed = map_tensors(torch.clone, dict(captured)), self.optimizer.state_dict()
        kind, groups = type(self.optimizer).__name__, packed["param_groups"]
        if (saved["type"], len(saved["groups"])) != (kind, len(groups)):
            raise GrowrlError(
                f"The saved optimizer is {saved['type']} with {len(saved['groups'])} group(s), and "
                f"this one is {kind} with {len(groups)}. Use the same one."
            )
        for group, settings in zip(groups, saved["groups"], strict=True):
            group.update(settings)
        # Torch's own loader knows which entries belong on the parameter's device.
        names, states = self._names().values(), saved["states"]
        packed["state"] |= {i: states[name] for i, name in enumerate(names) if name in states}
        self.optimizer.load_state_dict(packed)

    def _build(self) -> Optimizer:
        optimizer = self._factory(list(self._net.parameters()))
        if not isinstance(optimizer, Optimizer):
            raise GrowrlError("The optimizer function must return a torch.optim.Optimizer.")
        if set(self._net.parameters()).isdisjoint(_trained_by(optimizer)):
            raise GrowrlError(
                "The optimizer trains no parameter of the network. Build it from the function's "
                "argument: optimizer=lambda params: torch.optim.Adam(params)."
            )
        return optimizer

    def _names(self) -> dict[Tensor, str]:
        """A name for all that is trained, in order: a temperature outside the network too."""
        own: dict[Tensor, str] = {p: name for name, p in self._net.named_parameters()}
        outside = count()
        return {p: own.get(p) or f"#{next(outside)}" for p in _trained_by(self.optimizer)}


def _trained_by(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _carried(states: States, origins: Mapping[str, Origin], net: nn.Module) -> States:
    """The state of each parameter after an edit. A wholly new parameter has none."""
    carried = {name: state for name, state in states.items() if name.startswith("#")}
    for name, parameter in net.named_parameters():
        origin = origins.get(name)
        if origin is None or origin.source not in states:
            continue
        state = states[origin.source]
        # L-BFGS keeps one history for all parameters together, which no change leaves valid.
        if any(isinstance(value, list) for value in state.values()):
            continue
        if not origin.steps:
            carried[name] = state
        elif all(v.shape == origin.shape for v in state.values() if _is_array(v)):
            new = origin.new_elements(parameter.device)
            carried[name] = {
                key: torch.where(new, _start(key, value, parameter), origin.carry(value))
                if _is_array(value)
                else value
                for key, value in state.items()
            }
    return carried


def _is_array(value: object) -> bool:
    return isinstance(value, Tensor) and value.ndim > 0


def _start(key: str, old: Tensor, parameter: Tensor) -> Tensor:
    """Where a new slice's state starts. From a second moment of zero, its steps would be huge."""
    if key in _WEIGHT_AVERAGES:
        return parameter.detach()
    return old.new_zeros(()) if key in _FIRST_MOMENTS or (old < 0).any() else old.mean()
