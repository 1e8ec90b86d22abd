"""Supervised steps on a fixed set of states, through the same passes as Q-learning."""

import numpy as np
from numpy.typing import NDArray

from growrl.kernels.compiler import entry, inlined
from growrl.kernels.layout import Network
from growrl.kernels.passes import begin_learning, best_action, read, run
from growrl.kernels.structs import Floats
from growrl.kernels.vectors import LANES, clear, exp, load, shift, store

_network = Network.at


@inlined
def _cross_entropy(logits: Floats, best: int, policy: NDArray[np.float32], errors: Floats) -> None:
    """The gradient of one state's loss goes to `errors`, whose padding is left dirty."""
    highest, count = logits[best], len(policy)
    for column in range(0, count, LANES):
        store(errors, column, exp(load(logits, column) - highest))
    total = 0.0
    for action in range(count):
        total += errors[action]
    share = 1 / total
    for action in range(count):
        errors[action] = errors[action] * share - policy[action]


@entry
def train(
    address: int,
    data: tuple[NDArray[np.uint8], NDArray[np.float32], NDArray[np.float32]],
    level_weight: float,
    batches: NDArray[np.int64],
    rates: NDArray[np.float64],
) -> None:
    """Take a step at each of `rates`, on the states that the same row of `batches` lists.

    `data` has each state's frame, its teacher's probabilities, and the target for its mean output.
    """
    net, (frames, policy, levels) = _network(address), data
    head, actions, size = net.values, net.values.units, batches.shape[1]
    for step in range(len(rates)):
        rows = batches[step]
        for index in range(net.tensor_count):
            net.tensors[index].rate = rates[step]
        read(net, frames, rows)
        begin_learning(net)
        for sample in range(size):
            outputs = shift(head.values, sample * head.stride)
            errors = shift(head.errors, sample * head.stride)
            _cross_entropy(outputs, best_action(head, sample), policy[rows[sample]], errors)
            pull = 0.0
            for action in range(actions):
                pull += outputs[action]
            pull = pull / actions - levels[rows[sample]]
            pull *= 2 * level_weight / actions
            for action in range(actions):
                errors[action] = (errors[action] + pull) * (1 / size)
            clear(shift(errors, actions), head.lanes - actions)
        run(net.backward, net.online)
