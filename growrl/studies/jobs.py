"""A job is one run of a study. It is known by its settings, never by its arm's name."""

import hashlib
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from growrl.runs.settings import Settings

# These change nothing that a run computes.
HOUSEKEEPING = frozenset({"checkpoint_every", "checkpoint_seconds", "keep_checkpoints"})


@dataclass(frozen=True, eq=False)
class Job:
    settings: Settings
    name: str
    """For people: its arm."""
    origin: "Job | None" = None
    """The trunk whose checkpoint it starts from."""
    changes: Mapping[str, Any] | None = None
    """What a branch changes. Without them, the job is its origin's own run, carried on."""
    stop_at: int | None = None
    """Makes it a trunk: a run that is only wanted for its checkpoint of this frame."""
    disposable: bool = False
    """It only serves a choice, so its checkpoints go when it ends."""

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
        return range(first, self.stop_at or self.settings.frames)

    @cached_property
    def identity(self) -> dict[str, Any]:
        """All that decides its result."""
        identity = self.settings.model_dump(mode="json", exclude=set(HOUSEKEEPING))
        if self.parent:
            identity["parent"] = {"frame": self.parent.stop_at, **self.parent.identity}
        return identity

    @cached_property
    def key(self) -> str:
        """Its name on disk."""
        return f"{self._run_key}-to-{self.stop_at}" if self.stop_at else self._run_key

    @property
    def root(self) -> str:
        """Equal for jobs that share a checkpoint."""
        return (self.parent or self)._run_key

    @property
    def _run_key(self) -> str:
        # Defaults are left out, so that a release with a new setting still finds finished runs.
        # `agrees` notices a default that has changed.
        defaults = Settings(env=self.settings.env).model_dump(mode="json", exclude={"env"})
        own = _without({**self.identity, "parent": self.parent and self.parent.key}, defaults)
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


def _without(values: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: _without(value, defaults.get(key, {})) if isinstance(value, Mapping) else value
        for key, value in values.items()
        if key not in defaults or value != defaults[key]
    }
