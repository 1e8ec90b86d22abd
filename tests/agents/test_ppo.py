import math
from functools import partial

import numpy as np
import pytest
import torch

from growrl.agents.environments import make_environment
from growrl.agents.factory import Heads, build_network
from growrl.agents.ppo import PpoAgent
from growrl.agents.ppo_loss import Experience, PpoRule, advantages_of, ppo_loss
from growrl.agents.seeds import EpisodeSeeds
from growrl.agents.vector import make_streams

RULE = PpoRule(0.5, 0.5, 0.2, 0.5, 0.1, 0.5, batch_size=8, passes=2)


def test_advantages_by_hand():
    rewards, values = np.array([[1.0], [2], [4]]), np.array([[1.0], [2], [3], [8]])
    ended = np.array([[False], [True], [False]])
    assert advantages_of(rewards, values, ended, RULE)[:, 0].tolist() == [1, 0, 5]
    assert advantages_of(rewards, values, ended & False, RULE)[:, 0].tolist() == [1.6875, 2.75, 5]


def test_loss_by_hand():
    # Both ratios are 2. The clip holds the good action to 1.2, and leaves the bad one at 2.
    taken, advantages = torch.full((2,), 0.25).log(), torch.tensor([3.0, 1.0])
    batch = Experience(None, torch.tensor([0, 1]), taken, advantages, torch.tensor([1.0, 3.0]))
    loss = ppo_loss(lambda _: (torch.zeros(2, 2), torch.zeros(2, 1)), batch, RULE)
    assert loss.item() == pytest.approx(-(1.2 - 2) / 2 / 2**0.5 + 0.5 * 5 - 0.1 * math.log(2))


def test_a_truncated_episode_is_bootstrapped():
    make = partial(make_environment, "CartPole-v1", episode_limit=1)
    net = build_network("mlp:4", (4,), 2, 0, Heads(critic=True))
    net.head.critic.weight.data.zero_()
    net.head.critic.bias.data.fill_(10.0)
    streams = make_streams(make, EpisodeSeeds(0, "training"), 2, subprocesses=False)
    agent = PpoAgent(streams, net, torch.optim.SGD(net.parameters()), RULE, 6, lambda _: 1, 0)
    episodes = agent.advance(1)
    assert (agent.frame, agent.updates, len(episodes)) == (12, 4, 12)
    batch = agent.sample(200)
    assert set(batch.returns.tolist()) == {1 + 0.5 * 10}
    assert len(batch.inputs.unique(dim=0)) == 12  # every episode had a seed of its own
