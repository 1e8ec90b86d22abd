"""Compiled distillation, against what `growrl.distill` does in torch."""

import pytest
import torch
from torch import nn

from growrl import surgery
from growrl.agents.fused.tutor import tutor
from growrl.agents.networks import MlpQNetwork
from growrl.surgery.distillation.config import Course
from growrl.surgery.distillation.operation import give_course

COURSE = Course(steps=400, learning_rate=0.02, temperature=0.02, value_weight=0.1, states=1)
STATES, UNSEEN = torch.randn(2, 2000, 4, generator=torch.Generator().manual_seed(0))


class Teacher(nn.Module):
    def forward(self, x):
        return 5 + x[:, 3:4] + 0.1 * x[:, :3]


def taught(compiled, prepare=surgery.size):
    """The student, and whether the compiled tutor took it on."""
    torch.manual_seed(0)
    net, answers = surgery.wrap(MlpQNetwork((4,), 3, (16,)), STATES[:1]), []
    prepare(net)

    def noted(*arguments):
        answers.append(tutor(*arguments))
        return answers[-1]

    give_course(net, Teacher(), STATES, COURSE, None, 0, noted if compiled else None)
    return net, any(answers)


@pytest.mark.parametrize("compiled", [False, True])
def test_either_way_the_student_learns_the_actions_their_gaps_and_the_value(compiled):
    net, accepted = taught(compiled)
    own, wanted = net(UNSEEN).detach(), Teacher()(UNSEEN)
    assert accepted == compiled
    assert (own.argmax(1) == wanted.argmax(1)).float().mean() > 0.95
    assert (own.amax(1) - wanted.amax(1)).abs().mean() < 0.1  # the value's spread is 1
    own_gap, wanted_gap = (values.topk(2).values.diff().mean() for values in (own, wanted))
    assert own_gap / wanted_gap == pytest.approx(1, abs=0.2)


@pytest.mark.parametrize(
    "prepare",
    [
        lambda net: surgery.add_dendrites(net, ["head"], seed=0),
        lambda net: surgery.sparsify(net, 0.2, layers=["head"]),
        lambda net: net.head.requires_grad_(False),
    ],
)
def test_a_head_that_is_not_plain_is_left_to_torch(prepare):
    (net, accepted), (expected, _) = taught(True, prepare), taught(False, prepare)
    assert not accepted and torch.equal(net(UNSEEN), expected(UNSEEN))


def test_a_frozen_head_stays_as_it_is():
    before = []
    net, _ = taught(
        False,
        lambda net: before.extend(map(torch.clone, net.head.requires_grad_(False).parameters())),
    )
    assert all(map(torch.equal, before, net.head.parameters()))
