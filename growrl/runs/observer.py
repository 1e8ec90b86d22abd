"""How a run or a study tells its caller what is happening, and hears that it should stop."""


class Observer:
    """Ignores everything. Override what you want to hear."""

    def progressed(self, frame: int, frames: int, status: str) -> None:
        """`frame` of `frames` are played. A run says so about every hundred frames."""

    def say(self, message: str, *, detail: bool = False) -> None:
        """Something has happened, such as a decision. Each validation is a `detail`."""

    def notice(self, message: str) -> None:
        """Something that the user should know, and may not expect."""

    def should_stop(self) -> bool:
        """True makes every run write a checkpoint, and the call raise `InterruptedWorkError`."""
        return False
