"""A job is one run of a study. It is known by its settings and code, never by its arm's name."""

import hashlib
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from typing import Any

from growrl.agents.names import environment_id, is_minatar
from growrl.compression.settings import CompressionSettings
from growrl.format.actions import Choice
from growrl.options import TARGETS
from growrl.runs.settings import Settings
from growrl.upgrades.studies import Beginnings

# These say how a run is saved, and are no part of its identity.
CHECKPOINTING = {"checkpoint_every", "checkpoint_seconds", "keep_checkpoints"}
COMPRESSION_KEYS = (
    *(*TARGETS, "keep"),
    *("frames", "steps", "rounds", "reinforce_frames", "temperature", "validation_episodes"),
)
"""The settings of `growrl compress` that an arm may give. The study decides the others."""


@dataclass(frozen=True, eq=False)
class Job:
    settings: Settings
    name: str
    """What messages call it, which is usually the name of its arm."""
    beginnings: Beginnings
    """How its study began."""
    code: Mapping[str, str] = field(default_factory=dict)
    """The fingerprint of the user's code that its settings name."""
    origin: "Job | None" = None
    """The trunk that it starts from: the dense run, stopped at a frame where arms branch."""
    changes: Mapping[str, Any] | None = None
    """The settings that it changes as a branch. None if it simply continues the dense run."""
    stop_at: int | None = None
    """For a trunk, the frame of the checkpoint that it is run for."""
    disposable: bool = False
    """Only its score is needed, as in a trial, so its checkpoints are deleted when it ends."""
    compress: Mapping[str, Any] | None = None
    """Settings of `growrl compress`. With them, it distils the policy of the whole run `origin`."""
    again: bool = False
    """It repeats a finished run whose policy file is gone, to serve as a teacher."""

    def on_seed(self, seed: int) -> "Job":
        settings = self.settings.model_copy(update={"seed": seed})
        return replace(self, settings=settings, origin=self.origin and self.origin.on_seed(seed))

    @property
    def label(self) -> str:
        return f"{self.name}, {self.settings.env}, seed {self.settings.seed}"

    @property
    def parent(self) -> "Job | None":
        """The trunk that it branches off."""
        return None if self.changes is None else self.origin

    @property
    def frames(self) -> range:
        """The frames that it has to play itself."""
        first = self.origin.frames.stop if self.origin else 0
        if self.compress is not None:
            on_board = is_minatar(environment_id(self.settings.env))
            own = CompressionSettings(**self.compress).for_environment(Choice(1), is_board=on_board)
            taught = own.frames + own.rounds * (own.frames // 5) + (own.reinforce_frames or 0)
            return range(first, first + taught)
        return range(first, self.stop_at or self.settings.frames)

    @cached_property
    def identity(self) -> dict[str, Any]:
        """All that decides its result."""
        identity = self.settings.model_dump(mode="json", exclude=CHECKPOINTING)
        if self.code:
            identity["code"] = dict(self.code)
        if self.compress is not None:
            own = CompressionSettings(**self.compress)
            identity["compress"] = own.model_dump(mode="json", include=set(COMPRESSION_KEYS))
        if self.parent:
            identity["parent"] = {"frame": self.parent.stop_at, **self.parent.identity}
        return self.beginnings.as_hashed(identity)

    @cached_property
    def key(self) -> str:
        """Its name on disk."""
        if self.again:
            return f"{self._run_key}-again"
        return f"{self._run_key}-to-{self.stop_at}" if self.stop_at else self._run_key

    @property
    def root(self) -> str:
        """Equal for jobs that share a checkpoint, and for a student and its teacher."""
        if self.origin and self.compress is not None:
            return self.origin.root
        return (self.parent or self)._run_key

    @property
    def _run_key(self) -> str:
        # Defaults are left out, so that a release with a new setting still finds finished runs.
        # `agrees` notices a default that has changed.
        own = _changed_from(
            {**self.identity, "parent": self.parent and self.parent.key}, _class_defaults()
        )
        return f"{slug(self.settings.env)}-seed{self.settings.seed}-{digest(own)}"


def slug(game: str) -> str:
    """`game` as a part of a file's name."""
    return re.sub(r"[^a-z0-9_]+", "-", game.lower())[-40:].strip("-")


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:12]


def agrees(recorded: Any, wanted: Any) -> bool:
    """Whether two identities are equal in every setting that both know."""
    if isinstance(recorded, Mapping) and isinstance(wanted, Mapping):
        return all(agrees(recorded[key], wanted[key]) for key in recorded.keys() & wanted.keys())
    return bool(recorded == wanted)


@cache
def _class_defaults() -> dict[str, Any]:
    return Settings(env="breakout").model_dump(mode="json", exclude={"env"})


def _changed_from(values: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: _changed_from(value, defaults.get(key, {})) if isinstance(value, Mapping) else value
        for key, value in values.items()
        if key not in defaults or value != defaults[key]
    }
