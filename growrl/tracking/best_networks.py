"""The best networks seen so far: the one to export, and the one to teach from."""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from torch import nn

from growrl import surgery
from growrl.tracking.scores import Score

# In standard errors. A student that replaced its teacher by luck would pass its faults on.
_TEACHERS_LEAD = 2


class Record(NamedTuple):
    """A network as it was at one validation. `merit` is its smoothed score, turned upward."""

    merit: float
    validation: int
    parameters: int
    network: dict[str, Any]


@dataclass(frozen=True)
class BestNetworks:
    """Immutable, so that undoing a change is keeping the old value."""

    kept: Record | None = None
    """The best of the structure that was last kept."""
    trial: Record | None = None
    """The best of the structure that awaits its verdict."""
    teacher: Record | None = None
    """The best of any structure."""

    def offer(
        self, net: nn.Module, smoothed: Score, validation: int, *, on_trial: bool, teaching: bool
    ) -> "BestNetworks":
        """Enter `net` wherever it is at least as good as the holder."""
        slots = ["trial" if on_trial else "kept", *(["teacher"] if teaching else [])]
        size = surgery.count_parameters(net)

        def wins(slot: str) -> bool:
            old: Record | None = getattr(self, slot)
            if old is None:
                return True
            lead = _TEACHERS_LEAD if slot == "teacher" and size != old.parameters else 0
            return smoothed.mean >= old.merit + lead * math.sqrt(smoothed.variance or 0)

        won = list(filter(wins, slots))
        records = self if teaching else replace(self, teacher=None)
        if not won:
            return records
        record = Record(smoothed.mean, validation, size, surgery.capture(net))
        return replace(records, **dict.fromkeys(won, record))

    def after_keeping(self, parameters: int, has_target: bool) -> "BestNetworks":
        """The trial's structure stays. An older network competes on only if it is as small."""
        old = self.kept
        rivals = [self.trial] if self.trial else []
        if old and (old.parameters == parameters or (has_target and old.parameters < parameters)):
            rivals.append(old)
        return replace(self, kept=max(rivals, key=lambda r: r.merit, default=None), trial=None)

    def inherited(self) -> "BestNetworks":
        """For a run that branches off: all are from before its first validation."""
        records = (self.kept, self.trial, self.teacher or self.kept)
        return BestNetworks(*(record and record._replace(validation=0) for record in records))

    def to_tree(self) -> dict[str, Any]:
        return {slot: record and record._asdict() for slot, record in vars(self).items()}

    @classmethod
    def from_tree(cls, tree: dict[str, Any]) -> "BestNetworks":
        return cls(**{slot: record and Record(**record) for slot, record in tree.items()})
