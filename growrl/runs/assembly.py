"""From settings to the objects that train. Nothing here writes a file."""

import copy
import math
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.optim.lr_scheduler import ReduceLROnPlateau

from growrl import surgery
from growrl.agents import isolation
from growrl.agents.agent import Agent
from growrl.agents.environments import Environment, dimensions, reward_threshold
from growrl.agents.factory import build_network
from growrl.agents.fused.distillation import descend
from growrl.agents.seeds import part_seed
from growrl.errors import SettingError
from growrl.evaluation.protocol import Protocol
from growrl.evaluation.reevaluation import Reevaluation
from growrl.plugins import find, name_of
from growrl.runs.algorithms import find_algorithm
from growrl.runs.settings import Settings
from growrl.surgery.analysis.calling import action_values
from growrl.tracking.tracker import Tracker


@dataclass(frozen=True)
class Parts:
    """The live objects of a run: its network, tracker, agent and validation environment."""

    net: nn.Module
    tracker: Tracker
    agent: Agent
    sample_inputs: Callable[[], torch.Tensor]  # recent observations, (batch, *observation)
    validation_env: Environment
    reevaluation: Reevaluation
    backend: str
    backend_reason: str

    def close(self) -> None:
        self.agent.close()
        self.validation_env.close()


def isolated_torch(settings: Settings) -> AbstractContextManager[None]:
    """Give torch's process-wide state to one run, and put it back afterwards."""
    return isolation.isolated_torch(settings.seed, settings.threads, settings.device)


def assemble(settings: Settings, checkpoint: Mapping[str, Any] | None = None) -> Parts:
    """The parts of a run at frame 0. One that will go on from a `checkpoint` keeps its learner."""
    device, seed = isolation.checked_device(settings.device), settings.seed
    protocol, builder = Protocol.of(settings), find_algorithm(settings.agent)
    env = protocol.make_environment()
    shape, _, actions = dimensions(env)
    if settings.stop_at_threshold and reward_threshold(env) is None:
        raise SettingError(
            "stop_at_threshold", f"{settings.env} has no reward threshold.", "Turn it off."
        )
    heads = builder.heads(settings.algorithm)

    def network(name: str) -> nn.Module:
        return build_network(name, shape, actions, part_seed(seed, "network"), heads).to(device)

    example = torch.tensor(env.reset(seed=0)[0][None], device=device)
    outputs = [(1, actions), (1, 1)] if heads.critic else [(1, actions)]
    net = _wrapped(network(settings.network), example, outputs, settings)
    if settings.strategy == "start-small":
        _start_within(net, settings.schedule.max_parameters)
    descent = None if settings.backend == "torch" or device.type != "cpu" else descend
    began = checkpoint and (checkpoint["settings"]["backend"], checkpoint["backend"])
    keeps_torch = settings.backend == "auto" and began == ("auto", "torch")
    if keeps_torch:
        settings = settings.replace(backend="torch")
    algorithm = builder(settings.algorithm, net, env)
    episodes = min(settings.validation_episodes, settings.test_episodes)
    reevaluation = Reevaluation(protocol, env, episodes)
    tracker = Tracker(
        net,
        settings.schedule,
        optimizer=partial(_optimizer, settings),
        scheduler=partial(_scheduler, settings) if settings.scheduler == "plateau" else None,
        followers=algorithm.followers,
        batches=algorithm.batch,
        loss=algorithm.loss,
        seed=part_seed(seed, "tracker"),
        student=network,
        referee=reevaluation.latest_wins if settings.score == "validation" else None,
        descent=descent,
        progress=lambda: share_done(settings, agent),
        check=False,  # `runs.unused` knows what the user gave, and the replay needs no trial.
    )
    agent, backend = algorithm.agent(tracker)
    if keeps_torch:
        backend = backend._replace(reason="the run began with it")
    reevaluation.compiled = backend[0] == "fused"  # Only now is the learner known.
    return Parts(net, tracker, agent, lambda: algorithm.batch().inputs, env, reevaluation, *backend)


def share_done(settings: Settings, agent: Agent) -> float:
    """The share of the run's frames that is spent, or of its episodes if that is larger."""
    episodes = agent.episodes / (settings.episodes or math.inf)
    return max(agent.frame / settings.learning_frames, episodes)


def _start_within(net: nn.Module, limit: int | None) -> None:
    if limit is None or surgery.count_parameters(net) <= limit:
        return
    try:
        surgery.start_sparse(net, limit)
    except surgery.OutOfReachError as error:
        cause = f"this network cannot be masked to fewer than {error.smallest:,}."
        raise SettingError("schedule.max_parameters", cause, "Allow more, or narrow it.") from None


def _wrapped(
    net: nn.Module, example: torch.Tensor, outputs: list[tuple[int, int]], settings: Settings
) -> nn.Module:
    if settings.action_values:
        surgery.wrap(net, example, action_values=find("function", settings.action_values))
    found: object
    try:
        with torch.no_grad():
            result = copy.deepcopy(net).eval()(example)
            if surgery.is_wrapped(net) and len(outputs) == 1:
                result = action_values(net, result)
        found = [tuple(part.shape) for part in (result if len(outputs) > 1 else [result])]
    except (RuntimeError, TypeError, AttributeError) as error:
        found = str(error).partition("\n")[0]
    if found != outputs:
        raise SettingError(
            "network",
            f"{name_of(settings.network)} must map a {example.dtype} batch of "
            f"{tuple(example.shape)} to outputs of {outputs}, and gave: {found}.",
            "Convert the observation in `forward`, or the outputs with `action_values`.",
        )
    return surgery.wrap(net, example)


def _optimizer(settings: Settings, parameters: Iterable[Any]) -> torch.optim.Optimizer:
    common: dict[str, Any] = {"lr": settings.learning_rate, "eps": settings.optimizer_eps}
    if settings.optimizer == "adam":
        return torch.optim.Adam(parameters, foreach=True, **common)
    return torch.optim.RMSprop(
        parameters, alpha=settings.rmsprop_alpha, centered=settings.centered, foreach=True, **common
    )


def _scheduler(settings: Settings, optimizer: torch.optim.Optimizer) -> ReduceLROnPlateau:
    return ReduceLROnPlateau(
        optimizer,
        mode="max",
        patience=settings.scheduler_patience,
        factor=settings.scheduler_factor,
        min_lr=settings.learning_rate * settings.scheduler_floor,
    )
