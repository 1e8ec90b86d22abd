"""Where a teacher comes from: a policy file, a run folder, or a module."""

from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from growrl import surgery
from growrl.agents.atari import default_conditions
from growrl.agents.environments import dimensions
from growrl.agents.evaluation import Act
from growrl.agents.torch_learner import greedy_action
from growrl.errors import SettingError
from growrl.files import PathLike
from growrl.policies import load
from growrl.runs.folder import policy_path
from growrl.runs.scoring import Protocol, open_environment, protocol_for
from growrl.runtime import load_policy

_HANDED_ON = ("actions", "frames", "seed")


@dataclass(frozen=True)
class Teacher:
    """A wrapped network on the CPU, how it acts and is tested, and the `info` that it hands on."""

    net: nn.Module
    act: Act
    protocol: Protocol
    info: dict[str, Any]


def read_teacher(source: PathLike | nn.Module, env_name: str | None) -> Teacher:
    if isinstance(source, nn.Module):
        return _from_module(source, env_name)
    path = policy_path(source)
    policy = load_policy(path)
    protocol = protocol_for(policy, path, {"env": env_name} if env_name else {})
    with closing(open_environment(policy, path, protocol)) as env:
        net = surgery.wrap(load(path), torch.tensor(env.reset(seed=0)[0][None]))
    info = {key: value for key, value in policy.info.items() if key in _HANDED_ON}
    return Teacher(net.eval(), policy.best, protocol, info)


def _from_module(module: nn.Module, env_name: str | None) -> Teacher:
    if env_name is None:
        raise SettingError("env", "a module names none.", "Give one, as in env='CartPole-v1'.")
    protocol = Protocol(env=env_name, **default_conditions(env_name))
    with closing(protocol.make_environment()) as env:
        actions, example = dimensions(env)[2], torch.tensor(env.reset(seed=0)[0][None])
    net = surgery.wrap(surgery.copy_of(module).cpu().eval(), example)
    if (shape := getattr(net(example), "shape", None)) != (1, actions):
        cause = f"{env_name} has {actions} actions, and the module's output has the shape {shape}."
        raise SettingError("env", cause, "Give the one that it learned.")
    act = partial(greedy_action, net, torch.device("cpu"))
    return Teacher(net, act, protocol, {"actions": actions})
