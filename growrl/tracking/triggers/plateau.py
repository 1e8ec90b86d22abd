from growrl.tracking.triggers import Phase, Trigger, validations


class Plateau(Trigger):
    """Ends a phase after `patience` validations without improvement."""

    reads = ("patience", "warmup")
    outlasts_rollback = True

    def __call__(self, phase: Phase) -> str | bool:
        return phase.stale >= phase.patience and f"no improvement in {validations(phase.stale)}"
