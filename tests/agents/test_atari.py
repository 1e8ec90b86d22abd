import sys

import numpy as np
import pytest
import torch

from growrl import surgery
from growrl.agents.environments import dimensions, make_environment
from growrl.agents.factory import Heads, build_network
from growrl.agents.layers import NoisyLinear, as_policy
from growrl.agents.replay import Replay, replay_bytes
from growrl.errors import GrowrlError

SCREENS = (4, 80, 80)


def test_replay_rebuilds_the_emulators_stacks_from_single_frames():
    env = make_environment("PongNoFrameskip-v4", episode_limit=25, frame_skip=4)
    assert dimensions(env) == (SCREENS, np.uint8, 6)
    replay, played = Replay(40, SCREENS, np.uint8, seed=0, stacked=True), []
    for episode in range(3):
        observation, ended = env.reset(seed=episode)[0], False
        replay.begin(observation)
        while not ended:
            following, _, _, ended, _ = env.step(2 + len(played) // 3 % 2)
            replay.add(0, len(played), following, False)
            played.append((observation, following))
            observation = following
    batch = replay.sample(600)
    # Forty slots, less one for the last frame of the truncated episode.
    assert sorted(set(batch.returns.tolist())) == list(range(36, 75))
    assert len({observation.tobytes() for observation, _ in played[36:]}) > 20
    for number, *pair in zip(batch.returns, batch.inputs, batch.next_inputs, strict=True):
        np.testing.assert_array_equal(np.stack(pair), played[int(number)])


def test_100_000_frames_take_under_700_mb():
    replay = Replay(100_000, SCREENS, np.uint8, seed=0, stacked=True)
    held = sum(value.nbytes for value in vars(replay).values() if isinstance(value, np.ndarray))
    assert held == replay_bytes(100_000, SCREENS, np.uint8, stacked=True) <= 700e6


def test_a_missing_emulator_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "ale_py", None)
    with pytest.raises(GrowrlError, match=r"pip install '\.\[atari\]'"):
        make_environment("UnseenNoFrameskip-v4")


def test_the_network_of_the_recipe():
    net = build_network("atari:32-64-64x384", SCREENS, 6, 0, Heads(dueling=True, noisy=True))
    noisy = [tuple(m.weight.shape) for m in net.modules() if isinstance(m, NoisyLinear)]
    assert noisy == [(384, 2304), (384, 384), (1, 384), (384, 384), (6, 384)]
    norms = [m.normalized_shape for m in net.modules() if isinstance(m, torch.nn.LayerNorm)]
    assert norms == [(32, 19, 19), (64, 8, 8), (64, 6, 6), (384,), (384,), (384,)]


def test_the_advantage_is_centred_within_each_state():
    head, features = build_network("mlp:8", (3,), 4, 0, Heads(dueling=True)).head, torch.randn(5, 8)
    torch.testing.assert_close(head(features).mean(1, keepdim=True), head.value(features))


def test_noise_has_the_factorised_variance():
    torch.manual_seed(0)
    layer, inputs = NoisyLinear(torch.nn.Linear(4, 50)), torch.ones(1, 4)
    with torch.no_grad():
        noise = torch.cat([layer(inputs) for _ in range(2000)]) - layer.eval()(inputs)
    root = (2 / np.pi) ** 0.5  # the variance of sign(x) * sqrt(|x|) for a normal x
    assert noise.var().item() == pytest.approx(0.25**2 * root * (4 * root + 1), rel=0.1)


@pytest.mark.parametrize("heads", [Heads(dueling=True, noisy=True), Heads(critic=True)])
def test_a_policy_keeps_the_actions_and_drops_noise_and_critic(heads):
    inputs = torch.rand(5, 10, 10, 4) < 0.2
    net = surgery.wrap(build_network("conv:4x8", (10, 10, 4), 6, 0, heads), inputs)
    surgery.prune(net, 0.5)
    policy, outputs = as_policy(net), net.eval()(inputs)
    assert torch.equal(policy(inputs), outputs[0] if heads.critic else outputs)
    assert surgery.size(policy).parameters == 74 + 516 + 30 + 5 * heads.dueling
