"""The counts that a run carries along, and stores in each checkpoint."""

from dataclasses import dataclass, field


@dataclass
class RunCounters:
    start_parameters: int
    frame: int = 0  # of the latest checkpoint
    branched_at: int | None = None
    smoothed_return: float | None = None
    validation_return: float | None = None
    validation_episodes: int = 0
    validation_frames: int = 0
    uncharted_returns: list[float] = field(default_factory=list)

    # Wall-clock figures: the only state that differs between two runs of one seed.
    timed_frames: int = 0
    training_seconds: float = 0.0
    validation_seconds: float = 0.0
    checkpoint_seconds: float = 0.0
