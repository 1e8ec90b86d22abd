"""Supervised steps on a fixed set of states, through the same passes as Q-learning."""

import numpy as np
from numpy.typing import NDArray

from growrl.kernels.compiler import entry, inlined
from growrl.kernels.layout import Network
from growrl.kernels.passes import begin_learning, best_action, read, run
from growrl.kernels.structs import Floats
from growrl.kernels.vectors import LANES, clear, exp, load, shift, store

_network = Network.at
_Numbers = NDArray[np.float32]


@inlined
def _policy_errors(
    logits: Floats, best: int, policy: _Numbers, regrets: _Numbers, errors: Floats
) -> None:
    """The gradient of one state's loss goes to `errors`, whose padding is left dirty."""
    highest, count = logits[best], len(policy)
    for column in range(0, count, LANES):
        store(errors, column, exp(load(logits, column) - highest))
    total = regret = 0.0
    for action in range(count):
        total += errors[action]
        regret += errors[action] * regrets[action]
    share = 1 / total
    for action in range(count):
        chance = errors[action] * share
        errors[action] = chance * (1 + regrets[action] - regret * share) - policy[action]


@entry
def train(
    address: int,
    data: tuple[NDArray[np.uint8], _Numbers, _Numbers, _Numbers],
    level_weight: float,
    batches: NDArray[np.int64],
    rates: NDArray[np.float64],
) -> None:
    """Take a step at each of `rates`, on the states that the same row of `batches` lists.

    `data` has each state's frame, its teacher's probabilities and regrets, and its mean output.
    """
    net, (frames, policy, regrets, levels) = _network(address), data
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
            row = rows[sample]
            _policy_errors(outputs, best_action(head, sample), policy[row], regrets[row], errors)
            pull = 0.0
            for action in range(actions):
                pull += outputs[action]
            pull = pull / actions - levels[row]
            pull *= 2 * level_weight / actions
            for action in range(actions):
                errors[action] = (errors[action] + pull) * (1 / size)
            clear(shift(errors, actions), head.lanes - actions)
        run(net.backward, net.online)
