"""From settings to the objects that train. Nothing here writes a file."""

import copy
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.optim.lr_scheduler import ReduceLROnPlateau

from growrl import surgery
from growrl.agents.agent import Agent
from growrl.agents.dqn import DqnAgent, Pace
from growrl.agents.environments import Environment, dimensions, make_environment
from growrl.agents.episodes import EpisodeStream
from growrl.agents.factory import build_network, require_memory
from growrl.agents.fused import FusedLearner, obstacle
from growrl.agents.learner import Learner, UpdateRule
from growrl.agents.ramps import Ramp
from growrl.agents.replay import Replay, replay_bytes
from growrl.agents.seeds import EpisodeSeeds, part_seed
from growrl.agents.torch_learner import TorchLearner, td_loss
from growrl.errors import GrowrlError
from growrl.runs.settings import Settings
from growrl.tracking.tracker import Tracker

_SURGERY_BATCH = 256


@dataclass(frozen=True)
class Parts:
    """Everything of a run that computes."""

    net: nn.Module
    tracker: Tracker
    agent: Agent
    sample_inputs: Callable[[], torch.Tensor]  # recent observations, (batch, *observation)
    validation_env: Environment
    backend: str
    backend_reason: str

    def close(self) -> None:
        self.agent.close()
        self.validation_env.close()


@contextmanager
def isolated_torch(settings: Settings) -> Iterator[None]:
    """Give torch's process-wide state to one run, and put it back afterwards."""
    device = _device(settings)
    threads = torch.get_num_threads()
    flushing = (torch.tensor(1e-37) / 100).item() == 0  # torch has a setter for this but no getter
    with (
        torch.random.fork_rng(devices=[device] if device.type == "cuda" else []),
        torch.backends.cudnn.flags(enabled=True, benchmark=False, deterministic=True),
    ):
        torch.set_num_threads(settings.threads)
        torch.set_flush_denormal(True)  # the moments of dead units decay into slow denormals
        torch.manual_seed(part_seed(settings.seed, "torch"))
        try:
            yield
        finally:
            torch.set_num_threads(threads)
            torch.set_flush_denormal(flushing)


def assemble(settings: Settings) -> Parts:
    """The parts of a run at frame 0."""
    device, seed = _device(settings), settings.seed
    env = make_environment(settings.env, settings.episode_limit)
    shape, dtype, actions = dimensions(env)
    require_memory(
        4 * replay_bytes(settings.replay_capacity, shape, dtype),  # a checkpoint makes copies
        f"replay_capacity: a replay of {settings.replay_capacity:,} transitions",
        "Lower the capacity.",
    )
    stream = EpisodeStream(env, EpisodeSeeds(seed, "training"))
    replay = Replay(settings.replay_capacity, shape, dtype, part_seed(seed, "replay"))
    rule = UpdateRule(
        settings.batch_size, settings.gamma, settings.n_step, settings.double_q, settings.loss
    )

    def network(name: str) -> nn.Module:
        return build_network(name, shape, actions, part_seed(seed, "network")).to(device)

    example = torch.tensor(stream.observation[None], device=device)
    net = _wrapped(network(settings.network), example, actions, settings.network)
    target = copy.deepcopy(net).eval() if settings.target_network else None
    batches = partial(replay.sample, _SURGERY_BATCH, rule.n_step, rule.gamma, device)
    tracker = Tracker(
        net,
        settings.schedule,
        optimizer=partial(_optimizer, settings),
        scheduler=partial(_scheduler, settings) if settings.scheduler == "plateau" else None,
        followers=[] if target is None else [target],
        batches=batches,
        loss=lambda candidate, batch: td_loss(candidate, target, batch, rule),
        seed=part_seed(seed, "tracker"),
        student=network,
    )
    learner, backend, reason = _learner(settings, net, target, tracker.optimizer, replay, rule)
    agent = DqnAgent(
        stream,
        actions,
        replay,
        learner,
        _pace(settings),
        lambda: tracker.optimizer.param_groups[0]["lr"],
        part_seed(seed, "exploration"),
    )
    validation_env = make_environment(settings.env, settings.episode_limit)
    return Parts(net, tracker, agent, lambda: batches().inputs, validation_env, backend, reason)


def _device(settings: Settings) -> torch.device:
    device = torch.device(settings.device)
    if device.type == "cuda" and (device.index or 0) >= (count := torch.cuda.device_count()):
        raise GrowrlError(
            f"device: PyTorch {torch.__version__} sees {count} CUDA devices here, so there is no "
            f"{settings.device}. Use --device cpu, or install a CUDA build on a machine with a GPU."
        )
    return device


def _wrapped(net: nn.Module, example: torch.Tensor, actions: int, name: str) -> nn.Module:
    try:
        with torch.no_grad():
            found = tuple(copy.deepcopy(net).eval()(example).shape)
    except (RuntimeError, TypeError, AttributeError) as error:
        found = str(error).splitlines()[0]  # type: ignore[assignment]
    if found != (1, actions):
        raise GrowrlError(
            f"network: {name} must map a {example.dtype} batch of {tuple(example.shape)} to a "
            f"tensor of {(1, actions)}, and gave: {found}. Convert the observation in `forward`."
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


def _pace(settings: Settings) -> Pace:
    start = settings.learning_starts
    return Pace(
        learning_starts=start,
        update_every=settings.update_every,
        target_every=settings.target_every,
        target_tau=settings.target_tau,
        epsilon=Ramp(
            settings.epsilon_start, settings.epsilon_end, start, start + settings.epsilon_frames
        ),
        rate_factor=Ramp(1.0, settings.decay_to, settings.decay_start, settings.decay_end),
    )


def _learner(
    settings: Settings,
    net: nn.Module,
    target: nn.Module | None,
    optimizer: torch.optim.Optimizer,
    replay: Replay,
    rule: UpdateRule,
) -> tuple[Learner, str, str]:
    """The learner, its backend's name, and why that one."""
    arguments = net, target, optimizer, replay, rule
    if settings.backend == "torch":
        return TorchLearner(*arguments), "torch", "as asked"
    problem = obstacle(net, optimizer, rule, replay.dtype, _device(settings))
    if problem is None:
        reason = "as asked" if settings.backend == "fused" else "it is compiled for this network"
        return FusedLearner(*arguments), "fused", reason
    if settings.backend == "fused":
        raise GrowrlError(
            f"backend: the fused learner cannot run this: {problem}. Use --backend auto or torch."
        )
    return TorchLearner(*arguments), "torch", f"the fused learner cannot run this: {problem}"
