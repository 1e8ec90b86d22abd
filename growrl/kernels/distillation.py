"""Supervised steps on a fixed set of states, through the same passes as Q-learning."""

from growrl.kernels.compiler import entry, inlined
from growrl.kernels.inputs import gather_inputs
from growrl.kernels.layout import DistillData, Network
from growrl.kernels.passes import ONLINE, descend, forward
from growrl.kernels.structs import Floats
from growrl.kernels.vectors import LANES, clear, exp, load, shift, store

_network, _data = Network.at, DistillData.at


@inlined
def _cross_entropy(logits: Floats, best: int, policy: Floats, errors: Floats, count: int) -> None:
    """The gradient of one state's loss goes to `errors`, whose padding is left dirty."""
    highest = logits[best]
    for column in range(0, count, LANES):
        store(errors, column, exp(load(logits, column) - highest))
    total = 0.0
    for action in range(count):
        total += errors[action]
    share = 1 / total
    for action in range(count):
        errors[action] = errors[action] * share - policy[action]


@entry
def train(address: int, data_address: int, first: int, last: int) -> None:
    """Take steps `first` to `last` of a distillation."""
    net, data = _network(address), _data(data_address)
    head, actions, size = net.layers[net.depth - 1], net.actions, data.batch_size
    for step in range(first, last):
        rows = shift(data.rows, step * size)
        gather_inputs(net, data.frames, rows, size)
        forward(net, ONLINE, size)
        for sample in range(size):
            outputs = shift(head.output.values, sample * head.width)
            errors = shift(head.output.errors, sample * head.width)
            policy = shift(data.policy, rows[sample] * actions)
            _cross_entropy(outputs, net.chosen[sample], policy, errors, actions)
            pull = 0.0
            for action in range(actions):
                pull += outputs[action]
            pull = pull / actions - data.levels[rows[sample]]
            pull *= 2 * data.level_weight / actions
            for action in range(actions):
                errors[action] = (errors[action] + pull) * (1 / size)
            clear(shift(errors, actions), head.lanes - actions)
        for index in range(net.tensor_count):
            net.tensors[index].rate = data.rates[step]
        descend(net)
