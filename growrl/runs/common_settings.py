"""The settings that a run has under every algorithm."""

import re
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, Field

from growrl.agents.names import Preprocessing, parse_network, short_name
from growrl.errors import SettingError
from growrl.options import MOST_EPISODES, Count, Options
from growrl.plugins import plugin_setting
from growrl.tracking.schedule import Schedule

Recipe = Literal["large-batch", "fast", "reference", "mlp", "atari", "atari-small", "ppo"]
Strategy = Literal[
    "static",
    "grow",
    "dendrites",
    "prune",
    "grow-prune",
    "start-small",
    "static-sparse",
    "set",
    "rigl",
    "gradual",
]

Unused = Iterator[tuple[str, str]]
"""Pairs of some settings' names, with spaces between them, and why those have no effect."""


def _device(name: str) -> str:
    name = name.strip().lower()
    if not re.fullmatch(r"cpu|cuda(:\d{1,2})?", name):
        raise ValueError(f"{name!r} is not a device. Use cpu, cuda, or cuda:N for one of several")
    return name


def _network(given: Any) -> Any:
    return given if callable(given) else str(parse_network(given))


class CommonSettings(Options):
    """An algorithm's settings extend these with its own fields, checks and unused settings."""

    fixed_in_branch: ClassVar[tuple[str, ...]] = ()
    """Those of an algorithm's own settings on which a checkpoint's state depends."""

    env: Annotated[str, AfterValidator(short_name)]
    """A MinAtar game (asterix, breakout, freeway, seaquest, space_invaders) or a Gymnasium id."""
    recipe: Recipe = "reference"
    """How the agent learns (default: large-batch on MinAtar, atari-small on Atari, else mlp)."""
    network: Annotated[Any, AfterValidator(_network), plugin_setting("network")[1]] = "conv:16x128"
    """The start: conv:16x128+norm, conv:10-2x16, mlp:100, pixels:16-32-32x128, module:factory."""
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

    gamma: float = Field(default=0.99, ge=0, le=1)
    """The discount."""
    batch_size: Count = Field(default=32, ge=1, le=65_536)
    """Transitions in an update."""
    passes: Count = Field(default=0, ge=0, le=1000)
    """Passes over each rollout (PPO), or over the replay after each episode (DQN; 0: sample)."""
    learning_starts: Count = Field(default=5_000, ge=0)
    """Frames of random play before the first update (default: at most half of `frames`)."""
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
    weight_decay: float = Field(default=0.0, ge=0, le=100)
    """Each update shrinks the weights by this times the learning rate, as in AdamW."""
    max_grad_norm: float = Field(default=0.5, gt=0)
    """The norm to which gradients are clipped (default: 0.5 under PPO; DQN clips only if given)."""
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
    periodic_every: Count = Field(default=1_000, ge=100)
    """Updates between the schedule's periodic steps, which move the masks of rigl and the like."""
    recycle_every: Count = Field(default=0, ge=0)
    """Frames between restarts of dormant units, whatever the strategy (0: never)."""
    recycle_until: float = Field(default=0.7, gt=0, le=1)
    """The share of `frames` after which no unit is restarted, so that the last can still learn."""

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
        return 1

    @property
    def learning_frames(self) -> int:
        """The frame at which the algorithm's own loop ends."""
        return self.frames

    @property
    def can_train_twin(self) -> bool:
        return False

    def switches_in(self, layer: Mapping[str, Any]) -> dict[str, Any]:
        """The switches that one file or one set of flags turns on by giving their values."""
        return {}

    def check(self) -> None:
        """Raise if some of the settings contradict each other."""
        if self.centered and self.optimizer != "rmsprop":
            raise SettingError("centered", "only RMSprop is centred. Set the optimizer to rmsprop")
        if self.weight_decay * self.learning_rate >= 1:
            cause = "one update would take the weights to zero, or past it."
            raise SettingError("weight_decay", cause, "Keep it well under 1 / learning_rate")
        if 0 < self.decay_end < self.decay_start:
            raise SettingError("decay_end", f"give at least decay_start ({self.decay_start:,})")
        twins = any(self.schedule.settings(step).has_twin for step in self.schedule.plan)
        if twins and not self.can_train_twin:
            raise SettingError(
                "schedule.verdict",
                "a twin needs DQN, whose batches two networks can share, and validation episodes.",
                "Use the verdict history or always",
            )
        if self.schedule.mode != "max":
            raise SettingError("schedule.mode", "a run's score is a return, so it must be max")

    def unused(self) -> Unused:
        """The settings, outside the schedule, that others leave without any effect."""
        if self.optimizer != "rmsprop":
            yield "rmsprop_alpha", "the optimizer is not rmsprop"
        if self.decay_to == 1:
            yield "decay_start decay_end", "the rate does not decay while decay_to is 1"
        if self.scheduler == "none":
            yield "scheduler_patience scheduler_factor scheduler_floor", "scheduler is none"
        if not self.schedule.periodic:
            yield "periodic_every", "the schedule has no periodic steps"
        if not self.recycle_every:
            yield "recycle_until", "no unit is restarted while recycle_every is 0"
        elif self.recycle_every > round(self.recycle_until * self.frames):
            yield "recycle_every recycle_until", "the first restart would come after recycle_until"
        if not self.schedule.plan:
            yield "stop_when_complete", "the strategy has no plan to complete"
        if self.score == "validation":
            yield "score_every score_smoothing", "score is validation, not training"
        else:
            # The default phases of a plan are still scaled by `validate_every`.
            also = "" if self.schedule.plan or self.schedule.targets else "validate_every"
            yield f"validation_frames stop_at_threshold {also}", "score is training, not validation"
