"""Recording what a network computes, and proving that the kernels would train it as torch does.

A network is compiled only if it has no hook and no custom gradient, writes no buffer, parameter,
attribute or global, draws no random number, branches on no tensor, and makes the same calls in
train mode. Code whose state cannot be inspected, such as a clock or an iterator, also rules it out.
One step is then checked against torch.
"""

import sys
from collections.abc import Iterator
from typing import Any

import numba
import numpy as np
import torch
from torch import nn

from growrl import surgery
from growrl.agents.fused.effects import effects_of, hooks_of
from growrl.agents.fused.errors import UncoveredError, refuse
from growrl.agents.fused.packing import PackedNetwork, RecordedGraph, as_frames
from growrl.agents.fused.reach import reachable_values
from growrl.agents.layers import NoisyLinear, as_policy
from growrl.kernels import dqn
from growrl.policies.capture import agrees, capture_graph, to_float32
from growrl.policies.probes import probe, signature_of
from growrl.policies.tape import CaptureError
from growrl.policies.tensors import weights_of
from growrl.runtime.program import Program
from growrl.surgery.analysis.calling import action_values
from growrl.surgery.analysis.state import ATTRIBUTE, Wrapping, autograd, forked_generators, seeded

_SAMPLES = 6  # whose gradient is compared; with more, rounding would flip too many ReLUs
_TOLERANCE = 1e-3


def record(
    net: nn.Module, shape: tuple[int, ...], dtype: np.dtype[Any], batch_size: int = 1
) -> RecordedGraph:
    """The graph of `net`, if that is all that it does and the kernels can train it.

    Raises `UncoveredError` if not. The answer depends on the network's structure alone, never on
    its weights, so a resumed run gets the answer that it had before.
    """
    refuse(_obstacles(net, dtype))
    refuse(hooks_of(net))
    reachable_values(net)  # This refuses what cannot be followed, before any of it is run.
    # Random batches are modelled on the example. This one gives any booleans, small bytes, or
    # floats of either sign.
    example = torch.from_numpy(np.full((1, *shape), -1 if dtype == np.float32 else 3, dtype))
    wrapping = Wrapping(example, "single", torch.float32)
    wrapping.action_values = getattr(getattr(net, ATTRIBUTE, None), "action_values", None)
    trial = surgery.copy_of(net).requires_grad_(True)
    setattr(trial, ATTRIBUTE, wrapping)
    _randomize(trial, 0)
    policy = as_policy(trial)
    weights = weights_of(policy).tensors
    with forked_generators():
        try:
            signature = signature_of(policy)
            graph, constants = capture_graph(policy, signature, weights)
        except CaptureError as error:
            raise UncoveredError(f"it needs the network's graph, and {error}") from error
        assert signature is not None
        states = probe(trial, signature, max(batch_size, _SAMPLES))
        refuse(effects_of(policy, states))
    computed = Program(graph, signature, {**weights, **constants})([to_float32(states)])[0]
    if not agrees(computed, to_float32(action_values(policy, policy(states))), _TOLERANCE):
        raise UncoveredError(f"the network computes something else on a batch of {len(states)}")
    recording = RecordedGraph(graph, constants, shape, dtype)
    # Rounding can switch a ReLU on in one learner and off in the other. So a difference counts only
    # if it also shows with a second set of random weights.
    states = states[:_SAMPLES]
    if _difference(recording, trial, states) and (
        wrong := _difference(recording, _randomize(trial, 1), states)
    ):
        raise UncoveredError(
            f"its check of {wrong} against torch failed, although the network does nothing but "
            "compute its graph. This is a bug in growrl, so please report it"
        )
    return recording


def _obstacles(net: nn.Module, dtype: np.dtype[Any]) -> Iterator[str]:
    if vars(numba.config)["DISABLE_JIT"]:
        yield "it needs numba's compiler, which NUMBA_DISABLE_JIT has turned off"
    for parameter in net.parameters():
        if parameter.device.type != "cpu":
            yield f"it runs on the CPU, and the device is {parameter.device.type}"
        if parameter.dtype != torch.float32:
            yield "it computes in float32, and the network does not"
    if sys.byteorder != "little":
        yield "it needs a little-endian processor"
    if dtype not in (np.bool_, np.uint8, np.float32):
        yield f"it takes boolean, uint8 or float32 observations, not {dtype}"
    for name, module in net.named_modules():
        # The kernels have their own noisy layer, so the forward pass of this one is not recorded.
        forward = getattr(module.forward, "__func__", None)
        if isinstance(module, NoisyLinear) and forward is not NoisyLinear.forward:
            yield f"the noisy layer {name!r} has a forward pass of its own"


def _randomize(net: nn.Module, seed: int) -> nn.Module:
    """Trained weights could hide a mistake, as a closed gate hides its dendrite."""
    generator = torch.Generator().manual_seed(seed)
    for parameter in net.parameters():
        spread = parameter[0].numel() ** -0.5 if parameter.ndim > 1 else 0.5
        parameter.data.normal_(0, spread, generator=generator)
    return net


def _difference(recording: RecordedGraph, net: nn.Module, states: torch.Tensor) -> str | None:
    """The first result of one step in which the kernels differ from torch, if there is one."""
    # With no decay, Adam's first moment is the gradient.
    optimizer = torch.optim.Adam(net.parameters(), 0.0, betas=(0.0, 0.9))
    packed = PackedNetwork(recording, net, None, optimizer, len(states))
    output, slots = packed.struct.values, np.arange(len(states))
    actions, ones = slots % output.units, np.ones(len(states), np.float32)
    with seeded(net, 0):
        packed.set_noise(True)
    dqn.learn(packed.address, as_frames(states.numpy()), slots, actions, ones, ones, False)
    packed.store_moments(optimizer)
    with seeded(net, 0), autograd(True):
        values = action_values(net, net.train()(states)).reshape(len(states), -1)
        net.zero_grad()
        (values[slots, actions] - 1).square().mean().backward()
    if not agrees(output.values[slots, : output.units], values.detach().numpy(), _TOLERANCE):
        return "the outputs"
    for name, parameter in net.named_parameters():
        zeros = torch.zeros(parameter.shape)
        ours = optimizer.state[parameter].get("exp_avg", zeros)
        theirs = zeros if parameter.grad is None else parameter.grad
        if not agrees(ours.numpy(), theirs.numpy(), _TOLERANCE):
            return f"the gradient of {name!r}"
    return None
