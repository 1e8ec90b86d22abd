"""Recording what a network computes, and proving on a batch that the kernels compute the same."""

import sys
from types import BuiltinFunctionType, FunctionType
from typing import Any

import numpy as np
import torch
from torch import nn

from growrl import surgery
from growrl.agents.fused.errors import UncoveredError
from growrl.agents.fused.packing import PackedNetwork, Recording, as_frames
from growrl.agents.layers import as_policy
from growrl.kernels import dqn
from growrl.policies.capture import agrees, capture_graph
from growrl.policies.probes import probe, signature_of
from growrl.policies.tape import CaptureError
from growrl.policies.tensors import weights_of
from growrl.surgery.analysis.calling import action_values
from growrl.surgery.analysis.state import ATTRIBUTE, Wrapping, autograd, seeded

_SAMPLES = 6
_TOLERANCE = 1e-3
_SETTINGS = (int, float, str, FunctionType, BuiltinFunctionType)


def record(net: nn.Module, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Recording:
    """The graph of `net`, if the kernels can train it. Raises `UncoveredError` if not.

    The answer depends on the network's structure alone, never on its weights, so a resumed run
    gets the answer that it had before.
    """
    for parameter in net.parameters():
        if parameter.device.type != "cpu":
            raise UncoveredError(f"it runs on the CPU, and the device is {parameter.device.type}")
        if parameter.dtype != torch.float32:
            raise UncoveredError("it computes in float32, and the network does not")
    if sys.byteorder != "little":
        raise UncoveredError("it needs a little-endian processor")
    if dtype not in (np.bool_, np.uint8, np.float32):
        raise UncoveredError(f"it takes boolean, uint8 or float32 observations, not {dtype}")
    # Random batches are drawn like the example: as any booleans, small bytes, or of either sign.
    example = torch.from_numpy(np.full((1, *shape), -1 if dtype == np.float32 else 3, dtype))
    wrapping = Wrapping(example, "single", torch.float32)
    wrapping.action_values = getattr(getattr(net, ATTRIBUTE, None), "action_values", None)
    trial = surgery.copy_of(net).requires_grad_(True)
    setattr(trial, ATTRIBUTE, wrapping)
    _randomize(trial, 0)
    policy = as_policy(trial)
    try:
        signature = signature_of(policy)
        graph, constants = capture_graph(policy, signature, weights_of(policy).tensors)
    except CaptureError as error:
        raise UncoveredError(f"it needs the network's graph, and {error}") from error
    assert signature is not None
    recording = Recording(graph, constants, shape, dtype)
    states = probe(trial, signature, _SAMPLES)
    # Rounding may put one unit on the other side of a ReLU, but hardly with two sets of weights.
    if _difference(recording, trial, states) and (
        reason := _difference(recording, _randomize(trial, 1), states)
    ):
        raise UncoveredError(reason)
    return recording


def structure_of(net: nn.Module) -> list[Any]:
    """What a recording is good for: while this stays equal, the network need not be run again."""
    structure: list[Any] = [{name: (t.shape, t.dtype) for name, t in net.state_dict().items()}]
    for module in net.modules():
        settings = {key: v for key, v in vars(module).items() if isinstance(v, _SETTINGS)}
        hooks = [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]
        structure += type(module), settings | {"training": None}, hooks
    return structure


def _randomize(net: nn.Module, seed: int) -> nn.Module:
    """Trained weights could hide a mistake, as a closed gate hides its dendrite."""
    generator = torch.Generator().manual_seed(seed)
    for parameter in net.parameters():
        spread = parameter[0].numel() ** -0.5 if parameter.ndim > 1 else 0.5
        parameter.data.normal_(0, spread, generator=generator)
    return net


def _difference(recording: Recording, net: nn.Module, states: torch.Tensor) -> str | None:
    """How one step of the kernels differs from torch's, which sees what no graph of eval shows."""
    # With no decay, Adam's first moment is the gradient.
    optimizer = torch.optim.Adam(net.parameters(), 0.0, betas=(0.0, 0.9))
    packed = PackedNetwork(recording, net, None, optimizer, len(states))
    output, slots = packed.record.values, np.arange(len(states))
    actions, ones = slots % output.units, np.ones(len(states), np.float32)
    with seeded(net, 0):
        packed.set_noise(True)
    dqn.learn(packed.address, as_frames(states.numpy()), slots, actions, ones, ones, False)
    packed.store_moments(optimizer)
    with seeded(net, 0), autograd(True):
        values = action_values(net, net.train()(states))
        net.zero_grad()
        (values[slots, actions] - 1).square().mean().backward()
    if not agrees(output.values[slots, : output.units], values.detach().numpy(), _TOLERANCE):
        return "the network computes something else in train mode, as with dropout"
    for name, parameter in net.named_parameters():
        zeros = torch.zeros(parameter.shape)
        ours = optimizer.state[parameter].get("exp_avg", zeros)
        theirs = zeros if parameter.grad is None else parameter.grad
        if not agrees(ours.numpy(), theirs.numpy(), _TOLERANCE):
            return f"the gradient of {name!r} is not that of the graph, as after a detach"
    return None
