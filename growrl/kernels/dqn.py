"""What the fused learner calls: acting, one Q-learning update, and the upkeep between updates."""

from typing import Any

import numba

from growrl.kernels.compiler import entry, inlined
from growrl.kernels.inputs import gather_inputs
from growrl.kernels.layout import Batches, Network, Tensor
from growrl.kernels.optimizers import NEGLIGIBLE, settle
from growrl.kernels.passes import ONLINE, TARGET, descend, forward
from growrl.kernels.sampling import draw, follow
from growrl.kernels.vectors import LANES, clear, flushed, fma, load, load_word, store

_network, _batches, _tensor = Network.at, Batches.at, Tensor.at
carray: Any = vars(numba)["carray"]
_LOW_BITS = 0x0101010101010101
_GATHER_BITS = 0x0102040810204080  # a product with it has bit 0 of each byte in its top byte


@entry
def act(address: int) -> int:
    """The greedy action for `staged` or, if observations are numbers, the first of `inputs`."""
    net = _network(address)
    if net.boolean:
        staged, inputs = net.staged, net.inputs
        for octet in range(net.frame_bytes):
            inputs[octet] = ((load_word(staged, 8 * octet) & _LOW_BITS) * _GATHER_BITS) >> 56
    forward(net, ONLINE, 1)
    action: int = net.chosen[0]
    return action


@inlined
def _sample(batches: Batches, filled: int, seed: int, counter: int) -> None:
    size = batches.size
    flags, rewards = carray(batches.flags, batches.slots), carray(batches.rewards, batches.slots)
    starts, ends = carray(batches.starts, size), carray(batches.ends, size)
    returns, discounts = carray(batches.returns, size), carray(batches.discounts, size)
    draw(flags, filled, seed, counter, starts)
    follow(flags, rewards, batches.n_step, batches.gamma, starts, ends, returns, discounts)


@entry
def update(address: int, batches_address: int, filled: int, seed: int, counter: int) -> float:
    """Draw batch number `counter`, take one optimizer step, and return the loss before it."""
    net, batches = _network(address), _batches(batches_address)
    head, size, goals = net.layers[net.depth - 1].output, batches.size, batches.returns
    _sample(batches, filled, seed, counter)

    gather_inputs(net, batches.frames, batches.ends, size)
    forward(net, ONLINE if batches.double_q else TARGET, size)
    for sample in range(size):
        batches.ends[sample] = net.chosen[sample]
    if batches.double_q:
        forward(net, TARGET, 0)
    for sample in range(size):
        best = head.values[sample * head.stride + batches.ends[sample]]
        goals[sample] += batches.discounts[sample] * best

    gather_inputs(net, batches.frames, batches.starts, size)
    forward(net, ONLINE, size)
    clear(head.errors, size * head.stride)
    loss = 0.0
    for sample in range(size):
        at = sample * head.stride + batches.actions[batches.starts[sample]]
        error = float(head.values[at] - goals[sample])
        if not batches.huber:
            loss += error * error
            error *= 2
        elif abs(error) > 1:
            loss += abs(error) - 0.5
            error = 1.0 if error > 0 else -1.0
        else:
            loss += 0.5 * error * error
        head.errors[at] = error / size
    descend(net)
    return float(loss / size)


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
