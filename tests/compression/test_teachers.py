"""Other people's agents as teachers: each must give the values that its own code gives."""

import argparse
import json
import zipfile
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from torch import nn

import growrl
from growrl.compression.scaling import Standardiser
from growrl.compression.search import temperature_for
from growrl.compression.settings import CompressionSettings
from growrl.compression.sources import read_teacher
from growrl.compression.students import build_student

QUICK = {"frames": 300, "steps": 2, "rounds": 0, "validation_episodes": 10}
HERE = "tests.compression.test_teachers"


def teacher(source, env="CartPole-v1", **given):
    return read_teacher(source, CompressionSettings(keep="95%", env=env, **given))


class Screen(gym.Env):
    """Five steps of noise. The right action is whether the first channel's corner is bright."""

    observation_space = gym.spaces.Box(0, 255, (36, 36, 3), np.uint8)
    action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left = 5
        return self.draw(), {}

    def draw(self):
        self.screen = self.np_random.integers(0, 256, self.observation_space.shape, np.uint8)
        return self.screen

    def step(self, action):
        reward, self.left = float(action == (self.screen[0, 1, 0] > 127)), self.left - 1
        return self.draw(), reward, not self.left, False, {}


class Cube(Screen):
    observation_space = gym.spaces.Box(0, 255, (3, 3, 3), np.uint8)


gym.register("Screen-v0", Screen)
gym.register("Cube-v0", Cube)


class CubePlayer(nn.Module):
    """It plays perfectly, if it gets channels first and divided by 255."""

    def forward(self, x):
        return torch.stack([torch.full_like(x[:, 0, 0, 1], 0.5), x[:, 0, 0, 1]], 1) * self.scale

    def __init__(self):
        super().__init__()
        self.scale, self.ballast = nn.Parameter(torch.ones(())), nn.Linear(10, 10)


class MinAtarStyle(nn.Module):
    def __init__(self, in_channels, num_actions):
        super().__init__()
        self.conv, self.out = nn.Conv2d(in_channels, 2, 3), nn.Linear(128, num_actions)

    def forward(self, x):
        return self.out(self.conv(x).relu().view(x.size(0), -1))


class CleanRlStyle(nn.Module):
    def __init__(self, env):
        super().__init__()
        self.actor = nn.Linear(env.single_observation_space.shape[0], env.single_action_space.n)

    def forward(self, x):
        return torch.distributions.Categorical(logits=self.actor(x)), x.sum(1)


class Extractor(nn.Module):
    def __init__(self, observation_space, features_dim):
        super().__init__()
        self.features_dim = features_dim
        self.layer = nn.Linear(observation_space.shape[0], features_dim)

    def forward(self, x):
        return self.layer(x).sin()


def sb3_agent(path, algorithm, env, policy="MlpPolicy", **options):
    sb3 = pytest.importorskip("stable_baselines3")
    small = {"DQN": {"buffer_size": 10}, "PPO": {"n_steps": 4, "batch_size": 4, "n_epochs": 1}}
    given = {"policy_kwargs": options, "seed": 0, **small.get(algorithm, {})}
    model = getattr(sb3, algorithm)(policy, env, **given)
    model.learn(4).save(path)  # the zip of an agent that has played holds more fields
    return model


def sb3_preferences(model, observations):
    inputs = model.policy.obs_to_tensor(observations)[0]
    if hasattr(model, "q_net"):
        return model.q_net(inputs).log_softmax(1)
    return model.policy.get_distribution(inputs).distribution.logits


@pytest.mark.parametrize(
    "algorithm, env, policy, options",
    [
        ("DQN", "CartPole-v1", "MlpPolicy", {}),
        ("DQN", "FrozenLake-v1", "MlpPolicy", {"net_arch": [], "activation_fn": nn.ELU}),
        ("PPO", "CartPole-v1", "MlpPolicy", {"net_arch": {"pi": [4] * 6, "vf": [3]}}),
        ("A2C", "CartPole-v1", "MlpPolicy", {"activation_fn": nn.LeakyReLU}),
        ("DQN", "Screen-v0", "CnnPolicy", {}),
        ("PPO", "Screen-v0", "CnnPolicy", {"share_features_extractor": False}),
        ("A2C", "Screen-v0", "MlpPolicy", {"normalize_images": False}),
    ],
)
def test_a_zip_gives_its_agent_s_values_though_its_pickles_are_gone(
    tmp_path, algorithm, env, policy, options
):
    model = sb3_agent(tmp_path / "whole.zip", algorithm, gym.make(env), policy, **options)
    with (
        zipfile.ZipFile(tmp_path / "whole.zip") as whole,
        zipfile.ZipFile(tmp_path / "a.zip", "w") as bare,
    ):
        data = json.loads(
            whole.read("data"),
            object_hook=lambda o: o | {":serialized:": ""} if ":type:" in o else o,
        )
        bare.writestr("data", json.dumps(data))
        bare.writestr("policy.pth", whole.read("policy.pth"))
    space = gym.make(env).observation_space
    observations = np.stack([space.sample() for _ in range(5)])
    inputs = torch.tensor(observations)
    inputs = inputs if space.shape else nn.functional.one_hot(inputs, int(space.n))
    values = teacher(tmp_path / "a.zip", env).net(inputs).log_softmax(1)
    torch.testing.assert_close(values, sb3_preferences(model, observations))


def test_what_a_zip_leaves_unknown_is_asked_for(tmp_path):
    pytest.importorskip("stable_baselines3")
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.vec_env import VecNormalize

    env, path = VecNormalize(make_vec_env("CartPole-v1")), tmp_path / "agent.zip"
    own = {"features_extractor_class": Extractor, "features_extractor_kwargs": {"features_dim": 5}}
    model = sb3_agent(path, "A2C", env, **own)
    model.learn(20).save(path)
    with pytest.raises(growrl.GrowrlError, match=r"VecNormalize.*--statistics stats\.npz"):
        teacher(path)
    np.savez(statistics := tmp_path / "stats.npz", mean=env.obs_rms.mean, var=env.obs_rms.var)
    with pytest.raises(growrl.GrowrlError, match=r"extractor of its own.*--network"):
        teacher(path, statistics=statistics)
    net = teacher(path, statistics=statistics, network=f"{HERE}:Extractor").net
    states = torch.randn(5, 4)
    expected = sb3_preferences(model, env.normalize_obs(states.numpy()))
    torch.testing.assert_close(net(states).log_softmax(1), expected)
    with pytest.raises(growrl.GrowrlError, match=r"takes observations of \(4,\).*gives \(6,\)"):
        teacher(path, "Acrobot-v1", statistics="none")


@pytest.mark.parametrize(
    "pack",
    [
        lambda weights, other: weights,
        lambda weights, other: {f"module.{key}": t for key, t in weights.items()},
        lambda weights, other: {"t": 5, "target_net": other, "agent": {"policy_net": weights}},
    ],
)
def test_weights_are_found_in_a_checkpoint_and_get_floats_with_channels_first(tmp_path, pack):
    net = MinAtarStyle(4, 6)
    torch.save(pack(net.state_dict(), MinAtarStyle(4, 6).state_dict()), tmp_path / "w.pth")
    found = teacher(tmp_path / "w.pth", "breakout", network=f"{HERE}:MinAtarStyle")
    states = torch.rand(5, 10, 10, 4) > 0.8
    assert torch.equal(found.net(states), net(states.permute(0, 3, 1, 2).float().contiguous()))
    assert found.layout == "float32, channels first"


def test_a_class_may_take_an_environment_and_give_a_distribution(tmp_path):
    net = CleanRlStyle(gym.make_vec("CartPole-v1"))
    torch.save(net.state_dict(), tmp_path / "w.pt")
    found, states = teacher(tmp_path / "w.pt", network=CleanRlStyle), torch.randn(5, 4)
    assert torch.equal(found.net(states), net(states)[0].logits)


def test_where_shapes_do_not_tell_the_layout_the_return_does():
    found = teacher(CubePlayer(), "Cube-v0")
    assert found.layout == "float32, channels first, divided by 255" and found.trial_frames > 0


class Writes:
    def __reduce__(self):
        return Path.touch, (Path("ran"),)


@pytest.mark.parametrize(
    "content, given, message",
    [
        (lambda w: w, {"network": None}, "Name its class"),
        (lambda w: w, {"env": "asterix", "network": CubePlayer}, r"its weights are scale \[\]"),
        (lambda w: {"a": w, "b": w}, {}, "under 'a' and 'b'. Choose, as in --weights-key a"),
        (lambda w: {"online": w}, {"weights_key": "onlin"}, "Did you mean 'online'"),
        (lambda w: {"w": w, "x": Writes()}, {}, "Save the weights alone"),
        (lambda w: {"w": w, "x": argparse.Namespace()}, {}, "Save the weights alone"),
        (lambda w: w, {"env": None}, "names none"),
        (lambda w: w, {"statistics": "w.pt"}, "is not a .npz file"),
    ],
)
def test_a_checkpoint_that_cannot_be_used_is_refused_with_the_fix(
    tmp_path, monkeypatch, content, given, message
):
    monkeypatch.chdir(tmp_path)
    torch.save(content(MinAtarStyle(4, 6).state_dict()), "w.pt")
    with pytest.raises(growrl.GrowrlError, match=message):
        teacher("w.pt", **{"env": "breakout", "network": MinAtarStyle} | given)
    assert not Path("ran").exists()


@pytest.mark.parametrize("name", ["a.zip", "a.pt"])
@pytest.mark.parametrize("content", [b"", b"PK\x03\x04 cut short", b"some text"])
def test_a_damaged_file_is_named(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(growrl.GrowrlError, match=name):
        teacher(tmp_path / name, network=MinAtarStyle)


@pytest.mark.parametrize("sign, warned", [(1, False), (0, True)])
def test_the_teacher_s_return_comes_first_with_a_warning_if_it_is_poor(
    tmp_path, capsys, sign, warned
):
    net = CubePlayer()
    net.scale.data.fill_(sign)
    growrl.compress(
        net, env="Cube-v0", target_parameters=60, out=tmp_path / "s.safetensors", **QUICK
    )
    printed = capsys.readouterr().out
    assert printed.startswith("teacher: validation return")
    assert ("no better than at random" in printed) == warned


@pytest.mark.parametrize("network, shape", [("mlp:3", (2, 2)), ("conv:2x3", (4, 4, 3))])
def test_a_student_of_standardised_states_is_made_to_take_raw_ones(network, shape):
    states = (torch.rand(50, *shape) * torch.arange(shape[-1]) * 100 + 20).to(torch.uint8)
    student, standardise = build_student(network, states[:1], 2, 0), Standardiser(states)
    assert standardise(states).mean().abs() < 1e-5 < 0.5 < standardise(states).std() < 1
    folded = standardise.folded_into(student)
    torch.testing.assert_close(folded(states), student(standardise(states)))


def test_the_temperature_follows_the_gaps_between_legal_values():
    values = torch.tensor([[3.0, 2, 0], [1, 1, 1], [5, -torch.inf, 4], [0, 9, -1e9]])
    assert temperature_for(values) == pytest.approx(0.6 * 2)
    assert temperature_for(values * 50 + 7) == pytest.approx(50 * 0.6 * 2)
