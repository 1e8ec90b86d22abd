from typing import Any

from growrl.tracking.triggers import Phase, Trigger, validations


class Fixed(Trigger):
    """Ends a phase after `every` validations, and the first at validation `first`."""

    reads = ("every", "first")

    def __call__(self, phase: Phase) -> str | bool:
        return phase.age >= phase.step.every and f"scheduled after {validations(phase.step.every)}"

    def length(self, step: Any) -> int:
        return int(step.every)
