"""Supervised steps on a fixed set of states, through the same passes as Q-learning."""

import math

from growrl.kernels.compiler import entry, inlined
from growrl.kernels.inputs import gather_inputs
from growrl.kernels.layout import Course, Network
from growrl.kernels.passes import ONLINE, descend, forward
from growrl.kernels.structs import Floats
from growrl.kernels.vectors import LANES, clear, exp, load, shift, store

_network, _course = Network.at, Course.at


@inlined
def _cross_entropy(logits: Floats, best: int, policy: Floats, errors: Floats, count: int) -> float:
    """The loss of one state. Its gradient goes to `errors`, whose padding is left dirty."""
    highest = logits[best]
    for column in range(0, count, LANES):
        store(errors, column, exp(load(logits, column) - highest))
    total = loss = 0.0
    for action in range(count):
        total += errors[action]
        loss += policy[action] * (highest - logits[action])
    share = 1 / total
    for action in range(count):
        errors[action] = errors[action] * share - policy[action]
    return loss + math.log(total)


@entry
def study(address: int, course_address: int, first: int, last: int) -> None:
    """Take steps `first` to `last` of a course. If it `learns` nothing, write its targets."""
    net, course = _network(address), _course(course_address)
    head, actions, size = net.layers[net.depth - 1], net.actions, course.batch_size
    for step in range(first, last):
        rows = shift(course.rows, step * size)
        gather_inputs(net, course.frames, rows, size)
        forward(net, ONLINE, size)
        loss = 0.0
        for sample in range(size):
            outputs = shift(head.output.values, sample * head.width)
            errors = shift(head.output.errors, sample * head.width)
            targets = shift(course.targets, rows[sample] * actions)
            if not course.learns:
                for action in range(actions):
                    targets[action] = outputs[action]
                continue
            loss += _cross_entropy(outputs, net.chosen[sample], targets, errors, actions)
            pull = 0.0
            if course.level_weight:
                for action in range(actions):
                    pull += outputs[action]
                pull = pull / actions - course.levels[rows[sample]]
                loss += course.level_weight * pull * pull
                pull *= 2 * course.level_weight / actions
            for action in range(actions):
                errors[action] = (errors[action] + pull) * (1 / size)
            clear(shift(errors, actions), head.lanes - actions)
        if course.learns:
            course.losses[step] = loss / size
            for index in range(net.tensor_count):
                net.tensors[index].rate = course.rates[step]
            descend(net)
