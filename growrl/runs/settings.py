"""Each algorithm's own settings, and the flat union from which flags, files and help derive.

A new algorithm has a class here, and a module of its name in `algorithms/` that builds its agent.
"""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from growrl.errors import SettingError
from growrl.options import Count
from growrl.plugins import plugin_setting
from growrl.runs.common_settings import CommonSettings, Unused

# What learning without replay amounts to: each transition once, as it happens.
WITHOUT_REPLAY: dict[str, Any] = dict.fromkeys(
    ("replay_capacity", "batch_size", "n_step", "update_every"), 1
)
HOUSEKEEPING = ("checkpoint_every", "checkpoint_seconds", "keep_checkpoints", "subprocesses")
"""The settings that change nothing that a run computes."""


class DqnSettings(CommonSettings):
    fixed_in_branch: ClassVar[tuple[str, ...]] = (
        *("action_values", "dueling", "noisy", "prioritized", "standardize_rewards"),
        *("replay", "replay_capacity", "target_network"),
    )

    action_values: Annotated[Any, *plugin_setting("function")] | None = None
    """A function from your network's outputs to action values, as module:name (C51, quantiles)."""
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
    clip_gradients: bool = False
    """Clip DQN's gradients to `max_grad_norm` (default: only if that is given)."""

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
    reinforce_frames: Count = Field(default=0, ge=0)
    """The last of the `frames`, in which a distilled student learns from its own return (default:
    a twentieth of them where `grow-prune` has a student)."""

    @property
    def learning_frames(self) -> int:
        has_student = any("teacher" in step.needs for step in self.schedule.plan)
        return self.frames - self.reinforce_frames * has_student

    @property
    def can_train_twin(self) -> bool:
        return self.score == "validation"

    def switches_in(self, layer: Mapping[str, Any]) -> dict[str, Any]:
        given = "max_grad_norm" in layer or "clip_gradients" in layer
        return {"clip_gradients": layer.get("clip_gradients", True)} if given else {}

    def check(self) -> None:
        for key, value in WITHOUT_REPLAY.items():
            if not self.replay and getattr(self, key) != value:
                raise SettingError(key, f"without replay it can only be {value}. Remove it")
        if self.prioritized and (self.passes or not self.replay):
            raise SettingError("prioritized", "it needs replay, and no passes. Turn it off")
        if self.recycle_every and not self.replay:
            raise SettingError("recycle_every", "without replay most units look dormant. Remove it")
        if self.double_q and not self.target_network:
            raise SettingError("double_q", "it needs the target network. Turn that on, or this off")
        if self.reinforce_frames >= self.frames:
            raise SettingError("reinforce_frames", "they are a part of `frames`. Give fewer")
        super().check()

    def unused(self) -> Unused:
        yield from super().unused()
        if not self.clip_gradients:
            yield "max_grad_norm", "clip_gradients is off"
        if self.learning_frames == self.frames:
            yield "reinforce_frames", "no step of the plan distils a student"
        if self.passes:
            yield "update_every", "with passes, all updates come at the end of an episode"
        if not self.target_network:
            yield "target_every target_tau", "target_network is off"
        if not self.prioritized:
            yield "priority_exponent importance_start importance_frames", "prioritized is off"
        elif self.importance_start == 1:
            yield "importance_frames", "importance_start is 1 already"
        if self.epsilon_start == self.epsilon_end:
            names = "epsilon_frames" if self.prioritized else "epsilon_frames ramp"
            yield names, f"epsilon_start and epsilon_end are both {self.epsilon_end:g}"
        elif not self.epsilon_frames:
            yield "epsilon_start", "epsilon starts at epsilon_end while epsilon_frames is 0"


class PpoSettings(CommonSettings):
    fixed_in_branch: ClassVar[tuple[str, ...]] = ("environments",)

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

    @property
    def frames_per_stretch(self) -> int:
        return self.environments * self.rollout_steps

    def check(self) -> None:
        if self.learning_starts or not self.passes:
            raise SettingError("agent", "PPO needs passes and no learning_starts. Use recipe ppo")
        super().check()


ALGORITHMS: dict[str, type[CommonSettings]] = {"dqn": DqnSettings, "ppo": PpoSettings}


class Settings(PpoSettings, DqnSettings):
    """One run. The defaults here are the `reference` recipe's; `recipes.resolve` fills the rest."""

    agent: Literal["dqn", "ppo"] = "dqn"
    """The algorithm. Choose it through the recipe, which sets what suits it."""

    @property
    def algorithm(self) -> CommonSettings:
        """The settings that its algorithm has, as an instance of that algorithm's class."""
        kind = ALGORITHMS[self.agent]
        return kind.model_construct(**{key: getattr(self, key) for key in kind.model_fields})

    @property
    def frames_per_stretch(self) -> int:
        return self.algorithm.frames_per_stretch

    @property
    def learning_frames(self) -> int:
        return self.algorithm.learning_frames

    @property
    def can_train_twin(self) -> bool:
        return self.algorithm.can_train_twin

    def check(self) -> None:
        # Another algorithm's switches, such as `dueling`, are always an error, since they would
        # change how a network is sized. Its numbers are only unused, and `unused` lists them.
        for key, cause in self._of_other_algorithms():
            default = Settings.model_fields[key].default
            is_switch = isinstance(default, bool | None) and key not in HOUSEKEEPING
            if is_switch and getattr(self, key) != default:
                raise SettingError(key, f"{cause}. Remove it")
        self.algorithm.check()

    def unused(self) -> Unused:
        yield from self._of_other_algorithms()
        yield from self.algorithm.unused()

    def _of_other_algorithms(self) -> Unused:
        own = ALGORITHMS[self.agent].model_fields
        for name, kind in ALGORITHMS.items():
            cause = f"it is for {name.upper()}, and this agent is {self.agent.upper()}"
            yield from ((key, cause) for key in kind.model_fields if key not in own)

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        self.check()
        return self
