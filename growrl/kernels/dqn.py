"""What the fused learner calls: acting, one Q-learning update, and the upkeep between updates."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from growrl.kernels.compiler import call, entry
from growrl.kernels.inputs import gather_inputs
from growrl.kernels.layout import ONLINE, TARGET, Network, Tensor
from growrl.kernels.optimizers import NEGLIGIBLE, settle
from growrl.kernels.vectors import LANES, clear, flushed, fma, load, load_word, store

_network, _tensor = Network.at, Tensor.at
_LOW_BITS = 0x0101010101010101
_GATHER_BITS = 0x0102040810204080  # a product with it has bit 0 of each byte in its top byte


@entry
def act(address: int) -> int:
    """The greedy action for `staged` or, if observations are numbers, the first of `inputs`."""
    net = _network(address)
    if net.boolean:
        staged, inputs = net.staged, net.inputs
        for octet in range((net.cells + 7) >> 3):
            inputs[octet] = ((load_word(staged, 8 * octet) & _LOW_BITS) * _GATHER_BITS) >> 56
    call(net.forward, (net, ONLINE, 1))
    action: int = net.chosen[0]
    return action


@entry
def update(
    address: int, frames: NDArray[np.uint8], batch: Any, double_q: bool, huber: bool
) -> tuple[float, NDArray[np.float32]]:
    """One optimizer step on a batch of `Transitions`. Returns the loss and the errors before it."""
    net, (starts, ends, actions, returns, discounts, weights) = _network(address), batch
    head, size = net.layers[net.depth - 1].output, len(starts)
    chosen, errors = np.empty(size, np.int64), np.empty(size, np.float32)

    gather_inputs(net, frames, ends)
    call(net.forward, (net, ONLINE if double_q else TARGET, size))
    for sample in range(size):
        chosen[sample] = net.chosen[sample]
    if double_q:
        call(net.forward, (net, TARGET, 0))
    for sample in range(size):
        best = head.values[sample * head.stride + chosen[sample]]
        errors[sample] = -(returns[sample] + discounts[sample] * best)

    gather_inputs(net, frames, starts)
    call(net.forward, (net, ONLINE, size))
    clear(head.errors, size * head.stride)
    loss = 0.0
    for sample in range(size):
        at = sample * head.stride + actions[sample]
        errors[sample] += head.values[at]
        error = float(errors[sample])
        slope = max(-1.0, min(1.0, error)) if huber else 2 * error
        loss += weights[sample] * slope * (error - slope / 2 if huber else error / 2)
        head.errors[at] = weights[sample] * slope / size
    call(net.descend, (net,))
    return loss / size, errors


@entry
def blend_target(address: int, tau: float) -> None:
    """Move the target parameters a share `tau` of the way to the online ones."""
    net = _network(address)
    online, target = net.online, net.target
    for at in range(0, net.size, LANES):
        old = load(target, at)
        store(target, at, flushed(fma(tau, load(online, at) - old, old), NEGLIGIBLE))


@entry
def settle_moments(address: int, rows: int) -> None:
    """Bring the moments of a tensor of `rows` rows up to date."""
    tensor = _tensor(address)
    for row in range(rows):
        if tensor.owed[row] > 0:
            settle(tensor, row)
