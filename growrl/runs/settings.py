"""Every setting of a run, declared once. Flags, settings files and their help derive from here."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from growrl.agents.names import Preprocessing, parse_network, short_name
from growrl.errors import SettingError
from growrl.options import MOST_EPISODES, Count, Options
from growrl.plugins import plugin_setting
from growrl.tracking.schedule import Schedule

Recipe = Literal["fast", "reference", "mlp", "atari", "atari-small", "ppo"]
Strategy = Literal["static", "grow", "prune", "grow-prune", "start-small"]

# What learning without replay amounts to: each transition once, as it happens.
WITHOUT_REPLAY: dict[str, Any] = dict.fromkeys(
    ("replay_capacity", "batch_size", "n_step", "update_every"), 1
)
_DQN_SWITCHES = (
    "double_q",
    "dueling",
    "noisy",
    "prioritized",
    "standardize_rewards",
    "clip_rewards",
)


def _device(name: str) -> str:
    name = name.strip().lower()
    if not re.fullmatch(r"cpu|cuda(:\d{1,2})?", name):
        raise ValueError(f"{name!r} is not a device. Use cpu, cuda, or cuda:N for one of several")
    return name


def _network(given: Any) -> Any:
    return given if callable(given) else str(parse_network(given))


class Settings(Options):
    """One run. The defaults here are the `reference` recipe's; `recipes.resolve` fills the rest."""

    env: Annotated[str, AfterValidator(short_name)]
    """A MinAtar game (asterix, breakout, freeway, seaquest, space_invaders) or a Gymnasium id."""
    recipe: Recipe = "reference"
    """How the agent learns (default: fast on MinAtar, atari on Atari, else mlp)."""
    network: Annotated[Any, AfterValidator(_network), plugin_setting("network")[1]] = "conv:16x128"
    """The start: conv:16x128, conv:10-2x16, mlp:100, pixels:16-32-32x128, module:factory."""
    action_values: Annotated[Any, *plugin_setting("function")] | None = None
    """A function from your network's outputs to action values, as module:name (C51, quantiles)."""
    strategy: Strategy = "static"
    """How the network is restructured."""
    frames: Count = Field(default=5_000_000, ge=1)
    """The budget, in environment steps."""
    episodes: Count | None = Field(default=None, ge=1)
    """End after this many training episodes, if that comes before `frames`."""
    seed: Count = Field(default=0, ge=0, lt=2**32)
    """Fixes the whole run, its validation and test episodes included."""
    backend: Literal["auto", "torch", "fused"] = "auto"
    """The learner: compiled (fused), plain PyTorch, or the fastest that can run the network."""
    device: Annotated[str, AfterValidator(_device)] = "cpu"
    """cpu, cuda or cuda:N."""
    threads: Count = Field(default=1, ge=1, le=1024)
    """CPU threads for PyTorch. More than one rarely helps a small network."""
    episode_limit: Count | None = Field(default=None, ge=1)
    """Frames after which an episode is cut (none: the environment's own limit, or 10,000)."""
    training_episode_limit: Count | None = Field(default=None, ge=1)
    """A limit of its own for training episodes. Validation and test keep `episode_limit`."""
    frame_skip: Count = Field(default=1, ge=1, le=100)
    """On Atari, the emulator frames for which an action is held (default, or 1: the id's own)."""
    preprocessing: Preprocessing = "release-1"
    """On Atari, how screens become frames (default: 80x80; stored work keeps its own)."""

    agent: Literal["dqn", "ppo"] = "dqn"
    """The algorithm. Choose it through the recipe, which sets what suits it."""
    optimizer: Literal["rmsprop", "adam"] = "rmsprop"
    """The optimizer."""
    learning_rate: float = Field(default=2.5e-4, gt=0, le=10)
    """The step size."""
    optimizer_eps: float = Field(default=0.01, gt=0, le=10)
    """Added to the root of the second moment."""
    rmsprop_alpha: float = Field(default=0.95, gt=0, lt=1)
    """The decay of RMSprop's averages."""
    centered: bool = False
    """Use centred RMSprop."""
    decay_to: float = Field(default=1.0, ge=0, le=1)
    """The share of the learning rate that remains at `decay_end`; 1 is no decay."""
    decay_start: Count = Field(default=0, ge=0)
    """The frame at which the rate starts to fall linearly (default: half of `frames`)."""
    decay_end: Count = Field(default=0, ge=0)
    """The frame at which it stops falling (default: `frames`)."""
    scheduler: Literal["none", "plateau"] = "none"
    """plateau lowers the rate when validation stalls, and restarts with each restructuring."""
    scheduler_patience: Count = Field(default=5, ge=0)
    """Validations without a new best before the rate is lowered."""
    scheduler_factor: float = Field(default=0.5, gt=0, lt=1)
    """What each lowering multiplies the rate by."""
    scheduler_floor: float = Field(default=0.1, ge=0, le=1)
    """The lowest rate, as a share of `learning_rate`."""
    recycle_every: Count = Field(default=0, ge=0)
    """Frames between restarts of dormant units, whatever the strategy (0: never)."""
    recycle_until: float = Field(default=0.7, gt=0, le=1)
    """The share of `frames` after which no unit is restarted, so that the last can still learn."""

    gamma: float = Field(default=0.99, ge=0, le=1)
    """The discount."""
    batch_size: Count = Field(default=32, ge=1, le=65_536)
    """Transitions in an update."""
    n_step: Count = Field(default=1, ge=1, le=1000)
    """Rewards summed before bootstrapping."""
    double_q: bool = False
    """Let the online network choose the next action, and the target network value it."""
    loss: Literal["huber", "mse"] = "huber"
    """The loss on the temporal-difference error."""
    dueling: bool = False
    """Split a built-in network's head into a state's value and the actions' advantages."""
    noisy: bool = False
    """Give a built-in network's linear layers learned noise, which explores in training."""
    standardize_rewards: bool = False
    """Learn from rewards standardised by the mean and deviation of all so far."""
    clip_rewards: bool = False
    """Learn from rewards clipped to between -1 and 1. Returns are still reported unclipped."""
    passes: Count = Field(default=0, ge=0, le=1000)
    """Passes over each rollout (PPO), or over the replay after each episode (DQN; 0: sample)."""
    replay: bool = True
    """Without replay, each transition is learned from once, as it happens."""
    replay_capacity: Count = Field(default=100_000, ge=1)
    """Transitions kept."""
    prioritized: bool = False
    """Draw transitions in proportion to their error, raised to `priority_exponent`."""
    priority_exponent: float = Field(default=0.6, ge=0, le=1)
    """0 is uniform, and 1 is in full proportion."""
    importance_start: float = Field(default=0.4, ge=0, le=1)
    """The exponent of the weights that correct for priorities. It rises to 1."""
    importance_frames: Count = Field(default=1_000_000, ge=0)
    """Frames over which it rises, counted from `learning_starts`."""
    learning_starts: Count = Field(default=5_000, ge=0)
    """Frames of random play before the first update (default: at most half of `frames`)."""
    update_every: Count = Field(default=1, ge=1)
    """Frames between updates."""
    target_network: bool = True
    """Bootstrap from a delayed copy of the network."""
    target_every: Count = Field(default=1_000, ge=1)
    """Updates between moves of the target network."""
    target_tau: float = Field(default=1.0, gt=0, le=1)
    """How far the target moves towards the online network: 1 is a copy, less is a soft update."""
    epsilon_start: float = Field(default=1.0, ge=0, le=1)
    """The share of random actions when learning starts."""
    epsilon_end: float = Field(default=0.1, ge=0, le=1)
    """The share of random actions after `epsilon_frames`."""
    epsilon_frames: Count = Field(default=100_000, ge=0)
    """Frames over which epsilon falls, counted from `learning_starts`."""
    ramp: Literal["linear", "exponential"] = "linear"
    """How epsilon and importance move. An exponential ramp's frames are its time constant."""

    environments: Count = Field(default=32, ge=1, le=1024)
    """PPO: environments played side by side."""
    subprocesses: bool = False
    """PPO: give each environment a process. It pays only where a step is slow."""
    rollout_steps: Count = Field(default=64, ge=1)
    """PPO: steps of each environment in a rollout."""
    gae_lambda: float = Field(default=0.95, ge=0, le=1)
    """PPO: the decay of generalised advantage estimation."""
    clip: float = Field(default=0.2, gt=0, le=1)
    """PPO: how far from 1 the ratio of new to old probability still counts."""
    value_weight: float = Field(default=0.5, ge=0)
    """PPO: the weight of the value loss."""
    entropy_weight: float = Field(default=0.0, ge=0)
    """PPO: the weight of the entropy bonus."""
    max_grad_norm: float = Field(default=0.5, gt=0)
    """PPO: the norm to which a gradient is clipped."""

    score: Literal["validation", "training"] = "validation"
    """What the tracker is given: validation episodes, or the smoothed training return."""
    validate_every: Count = Field(default=25_000, ge=1)
    """Frames between validations (default: scaled to `frames`)."""
    validation_episodes: Count = Field(default=30, ge=1, le=MOST_EPISODES)
    """The most episodes in a validation."""
    validation_frames: Count = Field(default=7_500, ge=1)
    """Frames that a validation aims to stay under (default: 0.3 of `validate_every`)."""
    score_every: Count = Field(default=1_000, ge=1)
    """Episodes between training scores (default: scaled to `frames`)."""
    score_smoothing: float = Field(default=0.01, gt=0, le=1)
    """The weight of the latest episode in the smoothed training return."""
    test_episodes: Count = Field(default=100, ge=1, le=MOST_EPISODES)
    """Episodes on which the exported policy is scored."""
    evaluation_epsilon: float = Field(default=0.0, ge=0, le=1)
    """The share of random actions in validation and test, for a game with no chance in it."""
    stop_when_complete: bool = False
    """End when the plan does, instead of training the kept network on to `frames`."""
    stop_at_threshold: bool = False
    """End when the plan is complete and a validation reaches the environment's threshold."""

    checkpoint_every: Count = Field(default=500_000, ge=1)
    """Frames between checkpoints."""
    checkpoint_seconds: float = Field(default=120, gt=0)
    """Also checkpoint when this long has passed since the last one."""
    keep_checkpoints: bool = False
    """Keep every checkpoint, not only the latest and the one before it."""

    schedule: Schedule = Schedule(plan=())
    """The tracker's plan, triggers and limits."""

    @property
    def frames_per_stretch(self) -> int:
        """The frames between two moments at which the agent can be validated or restructured."""
        return self.environments * self.rollout_steps if self.agent == "ppo" else 1

    @property
    def can_train_twin(self) -> bool:
        return self.agent == "dqn" and self.score == "validation"

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        for key, value in WITHOUT_REPLAY.items():
            if not self.replay and getattr(self, key) != value:
                raise SettingError(key, f"without replay it can only be {value}. Remove it")
        for key in _DQN_SWITCHES if self.agent == "ppo" else ():
            if getattr(self, key):
                raise SettingError(key, "it is for DQN, and this agent is PPO. Turn it off")
        for key in ("replay", "target_network") if self.agent == "ppo" else ():
            if not getattr(self, key):
                raise SettingError(key, "only DQN has one to turn off, and this is PPO. Remove it")
        if self.agent == "ppo" and (self.learning_starts or not self.passes):
            raise SettingError("agent", "PPO needs passes and no learning_starts. Use recipe ppo")
        if self.prioritized and (self.passes or not self.replay):
            raise SettingError("prioritized", "it needs replay, and no passes. Turn it off")
        if self.recycle_every and not self.replay:
            raise SettingError("recycle_every", "without replay most units look dormant. Remove it")
        if self.centered and self.optimizer != "rmsprop":
            raise SettingError("centered", "only RMSprop is centred. Set the optimizer to rmsprop")
        if self.double_q and not self.target_network:
            raise SettingError("double_q", "it needs the target network. Turn that on, or this off")
        if 0 < self.decay_end < self.decay_start:
            raise SettingError("decay_end", f"give at least decay_start ({self.decay_start:,})")
        twins = any(self.schedule.settings(step).verdict == "twin" for step in self.schedule.plan)
        if twins and not self.can_train_twin:
            raise SettingError(
                "schedule.verdict",
                "a twin needs DQN, whose batches two networks can share, and validation episodes.",
                "Use the verdict history or always",
            )
        if self.schedule.mode != "max":
            raise SettingError("schedule.mode", "a run's score is a return, so it must be max")
        return self
