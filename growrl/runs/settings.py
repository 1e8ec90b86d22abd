"""Every setting of a run, declared once. Flags, settings files and their help derive from here."""

import re
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from growrl.agents.names import environment_id, parse_network, short_name
from growrl.options import Count, Options
from growrl.tracking.schedule import Schedule

Recipe = Literal["fast", "reference", "mlp"]
Strategy = Literal["static", "grow", "prune", "grow-prune"]

# What learning without replay amounts to: each transition once, as it happens.
WITHOUT_REPLAY = {"replay_capacity": 1, "batch_size": 1, "n_step": 1, "update_every": 1}


def _device(name: str) -> str:
    name = name.strip().lower()
    if not re.fullmatch(r"cpu|cuda(:\d{1,2})?", name):
        raise ValueError(f"{name!r} is not a device. Use cpu, cuda, or cuda:N for one of several")
    return name


class Settings(Options):
    """One run. The defaults here are the `reference` recipe's; `recipes.resolve` fills the rest."""

    env: Annotated[str, AfterValidator(lambda name: short_name(environment_id(name)))]
    """A MinAtar game (asterix, breakout, freeway, seaquest, space_invaders) or a Gymnasium id."""
    recipe: Recipe = "reference"
    """How the agent learns (default: fast on MinAtar, else mlp)."""
    network: Annotated[str, AfterValidator(lambda name: str(parse_network(name)))] = "conv:16x128"
    """What it starts as: conv:16x128, conv:10-2x16, mlp:100 or package.module:factory."""
    strategy: Strategy = "static"
    """How the network is restructured."""
    frames: Count = Field(5_000_000, ge=1)
    """The budget, in environment steps."""
    seed: Count = Field(0, ge=0, lt=2**32)
    """Fixes the whole run, its validation and test episodes included."""
    backend: Literal["auto", "torch", "fused"] = "auto"
    """The learner: compiled (fused), plain PyTorch, or the fastest that can run the network."""
    device: Annotated[str, AfterValidator(_device)] = "cpu"
    """cpu, cuda or cuda:N."""
    threads: Count = Field(1, ge=1, le=1024)
    """CPU threads for PyTorch. More than one rarely helps a small network."""
    episode_limit: Count | None = Field(None, ge=1)
    """Frames after which an episode is cut (none: the environment's own limit, or 10,000)."""

    optimizer: Literal["rmsprop", "adam"] = "rmsprop"
    """The optimizer."""
    learning_rate: float = Field(2.5e-4, gt=0, le=10)
    """The step size."""
    optimizer_eps: float = Field(0.01, gt=0, le=10)
    """Added to the root of the second moment."""
    rmsprop_alpha: float = Field(0.95, gt=0, lt=1)
    """The decay of RMSprop's averages."""
    centered: bool = False
    """Use centred RMSprop."""
    decay_to: float = Field(1.0, ge=0, le=1)
    """The share of the learning rate that remains at `decay_end`; 1 is no decay."""
    decay_start: Count = Field(0, ge=0)
    """The frame at which the rate starts to fall linearly (default: half of `frames`)."""
    decay_end: Count = Field(0, ge=0)
    """The frame at which it stops falling (default: `frames`)."""
    scheduler: Literal["none", "plateau"] = "none"
    """plateau lowers the rate when validation stalls, and restarts with each restructuring."""
    scheduler_patience: Count = Field(5, ge=0)
    """Validations without a new best before the rate is lowered."""
    scheduler_factor: float = Field(0.5, gt=0, lt=1)
    """What each lowering multiplies the rate by."""
    scheduler_floor: float = Field(0.1, ge=0, le=1)
    """The lowest rate, as a share of `learning_rate`."""

    gamma: float = Field(0.99, ge=0, le=1)
    """The discount."""
    batch_size: Count = Field(32, ge=1, le=65_536)
    """Transitions in an update."""
    n_step: Count = Field(1, ge=1, le=1000)
    """Rewards summed before bootstrapping."""
    double_q: bool = False
    """Let the online network choose the next action, and the target network value it."""
    loss: Literal["huber", "mse"] = "huber"
    """The loss on the temporal-difference error."""
    replay: bool = True
    """Without replay, each transition is learned from once, as it happens."""
    replay_capacity: Count = Field(100_000, ge=1)
    """Transitions kept."""
    learning_starts: Count = Field(5_000, ge=0)
    """Frames of random play before the first update (default: at most half of `frames`)."""
    update_every: Count = Field(1, ge=1)
    """Frames between updates."""
    target_network: bool = True
    """Bootstrap from a delayed copy of the network."""
    target_every: Count = Field(1_000, ge=1)
    """Updates between moves of the target network."""
    target_tau: float = Field(1.0, gt=0, le=1)
    """How far the target moves towards the online network: 1 is a copy, less is a soft update."""
    epsilon_start: float = Field(1.0, ge=0, le=1)
    """The share of random actions when learning starts."""
    epsilon_end: float = Field(0.1, ge=0, le=1)
    """The share of random actions after `epsilon_frames`."""
    epsilon_frames: Count = Field(100_000, ge=0)
    """Frames over which epsilon falls, counted from `learning_starts`."""

    score: Literal["validation", "training"] = "validation"
    """What the tracker is given: greedy validation episodes, or the smoothed training return."""
    validate_every: Count = Field(25_000, ge=1)
    """Frames between validations (default: scaled to `frames`)."""
    validation_episodes: Count = Field(30, ge=1)
    """The most episodes in a validation."""
    validation_frames: Count = Field(7_500, ge=1)
    """Frames that a validation aims to stay under (default: 0.3 of `validate_every`)."""
    score_every: Count = Field(1_000, ge=1)
    """Episodes between training scores (default: scaled to `frames`)."""
    score_smoothing: float = Field(0.01, gt=0, le=1)
    """The weight of the latest episode in the smoothed training return."""
    test_episodes: Count = Field(100, ge=1)
    """Episodes on which the exported policy is scored."""
    stop_when_complete: bool = False
    """End when the plan does, instead of training the kept network on to `frames`."""

    checkpoint_every: Count = Field(500_000, ge=1)
    """Frames between checkpoints."""
    checkpoint_seconds: float = Field(120, gt=0)
    """Also checkpoint when this long has passed since the last one."""
    keep_checkpoints: bool = False
    """Keep every checkpoint, not only the latest and the one before it."""

    schedule: Schedule = Schedule(plan=())
    """The tracker's plan, triggers and limits."""

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        for key, value in WITHOUT_REPLAY.items():
            if not self.replay and getattr(self, key) != value:
                raise ValueError(f"{key}: without replay it can only be {value}. Remove it")
        if self.centered and self.optimizer != "rmsprop":
            raise ValueError("centered: only RMSprop is centred. Set the optimizer to rmsprop")
        if self.double_q and not self.target_network:
            raise ValueError("double_q: it needs the target network. Turn one of the two around")
        if self.decay_end < self.decay_start and self.decay_end:
            raise ValueError(f"decay_end: it must be at least decay_start ({self.decay_start:,})")
        if self.schedule.mode != "max":
            raise ValueError("schedule.mode: a run's score is a return, so it must be max")
        return self
