import copy

import numpy as np
import pytest
import torch
from torch import nn

from growrl.agents.dqn import DqnAgent, Pace
from growrl.agents.environments import make_environment
from growrl.agents.episodes import EpisodeStream
from growrl.agents.factory import build_network
from growrl.agents.learner import UpdateRule
from growrl.agents.ramps import Ramp
from growrl.agents.replay import Batch, Replay
from growrl.agents.seeds import EpisodeSeeds
from growrl.agents.torch_learner import TorchLearner, td_loss


def table(values):
    """A network whose values for the one-hot state i are row i."""
    net = nn.Linear(2, 2, bias=False)
    net.weight.data = torch.tensor(values).T.clone()
    return net


# Q(0, 1) = 2, reward 1, discount 0.5. In state 1 the online network prefers action 0.
@pytest.mark.parametrize(
    ("rule", "with_target", "expected"),
    [
        (UpdateRule(), True, (1 + 0.5 * 10 - 2) - 0.5),
        (UpdateRule(loss="mse"), True, (1 + 0.5 * 10 - 2) ** 2),
        (UpdateRule(double_q=True), True, 0.5 * (1 + 0.5 * 3 - 2) ** 2),
        (UpdateRule(loss="mse"), False, (1 + 0.5 * 8 - 2) ** 2),
    ],
)
def test_loss_by_hand(rule, with_target, expected):
    net, target = table([[0.0, 2.0], [8.0, 4.0]]), table([[0.0, 0.0], [3.0, 10.0]])
    states = torch.eye(2)
    batch = Batch(states[:1], torch.tensor([1]), torch.ones(1), torch.tensor([0.5]), states[1:])
    assert td_loss(net, target if with_target else None, batch, rule).item() == expected


@pytest.mark.parametrize(("tau", "expected"), [(1.0, 8.0), (0.25, 5.0)])
def test_hard_and_soft_target_updates(tau, expected):
    net, target = table([[8.0] * 2] * 2), table([[4.0] * 2] * 2)
    optimizer = torch.optim.SGD(net.parameters())
    TorchLearner(net, target, optimizer, None, UpdateRule()).update_target(tau)
    assert (target.weight == expected).all()


def test_reference_network_size():
    net = build_network("conv:16x128", (10, 10, 4), 6, seed=0)
    assert sum(p.numel() for p in net.parameters()) == 132_566


def test_ramp():
    assert [Ramp(1.0, 0.5, 10, 20)(frame) for frame in (0, 10, 15, 20, 99)] == [
        1,
        1,
        0.75,
        0.5,
        0.5,
    ]


class Recorder(TorchLearner):
    calls: list

    def update(self):
        self.calls.append(("update", self.optimizer.param_groups[0]["lr"]))
        return super().update()

    def update_target(self, tau):
        self.calls.append(("target", tau))


def make_agent():
    net = build_network("mlp:4", (4,), 2, seed=0)
    replay = Replay(1000, (4,), np.float32, seed=0)
    optimizer = torch.optim.SGD(net.parameters(), lr=2**-10)
    learner = Recorder(net, copy.deepcopy(net), optimizer, replay, UpdateRule())
    learner.calls = []
    stream = EpisodeStream(make_environment("CartPole-v1"), EpisodeSeeds(0, "training"))
    pace = Pace(100, 50, 2, 0.5, Ramp(1, 0, 100, 200), Ramp(1, 0.5, 100, 200))
    return DqnAgent(stream, 2, learner, pace, 0)


def test_the_loop_keeps_its_pace():
    agent = make_agent()
    agent.advance(300)
    full, half, target = ("update", 2**-10), ("update", 2**-11), ("target", 0.5)
    assert agent.learner.calls == [full, half, target, half, half, target]


def test_a_scheduler_sees_and_sets_the_rate_without_its_decay():
    agent = make_agent()
    agent.advance(250)
    group = agent.learner.optimizer.param_groups[0]
    with agent.paused():
        assert group["lr"] == 2**-10
        group["lr"] = 2**-12
    assert group["lr"] == 2**-13


def test_where_the_loop_pauses_makes_no_difference():
    straight, broken = make_agent(), make_agent()
    episodes = []
    for frame in range(7, 701, 7):
        episodes += broken.advance(frame)
        with broken.paused():
            pass
    assert episodes == straight.advance(700)
    assert torch.equal(straight.learner.net.head.weight, broken.learner.net.head.weight)
