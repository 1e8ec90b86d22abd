"""Carrying an optimizer's state across a change of the parameters that it trains."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from growrl.errors import GrowrlError
from growrl.surgery.analysis.calling import map_tensors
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


def build_optimizer(factory: OptimizerFactory, net: nn.Module) -> Optimizer:
    """Call the factory, and check that what it gives trains this network."""
    optimizer = checked_factory(factory)(list(net.parameters()))
    if not isinstance(optimizer, Optimizer):
        raise GrowrlError("The optimizer function must return a torch.optim.Optimizer.")
    if set(net.parameters()).isdisjoint(_trained_by(optimizer)):
        raise GrowrlError(
            "The optimizer trains no parameter of the network. Build it from the function's "
            "argument: optimizer=lambda params: torch.optim.Adam(params)."
        )
    return optimizer


def _trained_by(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _names(optimizer: Optimizer, net: nn.Module) -> dict[Tensor, str]:
    """A name for all that the optimizer trains, such as a temperature outside the network too."""
    names: dict[Tensor, str] = {parameter: name for name, parameter in net.named_parameters()}
    outside = [parameter for parameter in _trained_by(optimizer) if parameter not in names]
    return names | {parameter: f"#{index}" for index, parameter in enumerate(outside)}


def states_by_name(optimizer: Optimizer, net: nn.Module) -> States:
    """The optimizer's state, by the name of the parameter. Nothing is copied."""
    names = _names(optimizer, net)
    return {names[p]: state for p, state in optimizer.state.items() if p in names and state}


def carry_states(states: States, origins: Mapping[str, Origin], net: nn.Module) -> States:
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


def refill(optimizer: Optimizer, factory: OptimizerFactory, net: nn.Module, states: States) -> None:
    """Call the factory again, and move its groups, with `states`, into the same optimizer."""
    fresh = build_optimizer(factory, net)
    if fresh is optimizer or type(fresh) is not type(optimizer):
        raise GrowrlError(
            "The optimizer function must build a new optimizer of one type each time."
        )
    names = _names(fresh, net)
    # The optimizer's hooks, and the wrapper that a scheduler puts around `step`, are the caller's.
    vars(optimizer).update(
        {key: value for key, value in vars(fresh).items() if "hook" not in key and key != "step"}
    )
    for parameter in _trained_by(optimizer):
        if names[parameter] in states:
            optimizer.state[parameter] = dict(states[names[parameter]])


def watch_coverage(optimizer: Optimizer, net: nn.Module) -> Callable[[], None]:
    """A check, for after a refill, that the factory has followed the network's change."""
    before = set(net.parameters())
    trained_all = {p for p in before if p.requires_grad} <= set(_trained_by(optimizer))

    def check() -> None:
        trained, live = set(_trained_by(optimizer)), dict(net.named_parameters())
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

    return check


def remember_optimizer(optimizer: Optimizer) -> Callable[[], None]:
    """A function that puts the optimizer back as it is now, provided that it takes no step."""
    attributes = dict(vars(optimizer))
    groups = [(group, dict(group)) for group in optimizer.param_groups]

    def put_back() -> None:
        vars(optimizer).clear()
        vars(optimizer).update(attributes)
        for group, settings in groups:
            group.clear()
            group.update(settings)

    return put_back


def capture_optimizer(optimizer: Optimizer, net: nn.Module) -> dict[str, Any]:
    """The optimizer's state and the settings of its groups, copied to the CPU."""
    tree = {
        "type": type(optimizer).__name__,
        "groups": [
            {key: value for key, value in group.items() if key != "params"}
            for group in optimizer.param_groups
        ],
        "states": dict(states_by_name(optimizer, net)),
    }
    copied: dict[str, Any] = map_tensors(lambda t: t.detach().to("cpu", copy=True), tree)
    return copied


def reinstate_optimizer(
    optimizer: Optimizer, factory: OptimizerFactory, net: nn.Module, captured: Mapping[str, Any]
) -> None:
    """Put the optimizer into the captured state, over the network's present parameters."""
    refill(optimizer, factory, net, {})
    groups = len(captured["groups"])
    if (captured["type"], groups) != (type(optimizer).__name__, len(optimizer.param_groups)):
        raise GrowrlError(
            f"The saved optimizer is {captured['type']} with {groups} group(s), and this one is "
            f"{type(optimizer).__name__} with {len(optimizer.param_groups)}. Use the same one."
        )
    saved, names = map_tensors(torch.clone, dict(captured)), _names(optimizer, net)
    packed = optimizer.state_dict()
    for group, settings in zip(packed["param_groups"], saved["groups"], strict=True):
        group.update(settings)
    # Torch's own loader knows which entries belong on the parameter's device.
    packed["state"] |= {
        index: saved["states"][names[parameter]]
        for index, parameter in enumerate(_trained_by(optimizer))
        if names[parameter] in saved["states"]
    }
    optimizer.load_state_dict(packed)
