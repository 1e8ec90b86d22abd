"""Training times that can be compared, although machines of different speed measured them."""

from collections.abc import Mapping
from statistics import fmean

from growrl.studies.records import Result

Results = Mapping[tuple[str, str], Mapping[int, Result]]


def scale_times(results: Results, baseline: str) -> list[str]:
    """Bring the times in `results` to the speed of the baseline's machine. Returns what to note.

    A validation frame is mostly the game's own work, so its time shows how fast the machine was
    during a run. Runs of one kind of processor keep their times.
    """
    runs = [(arm, game, run) for (arm, game), own in results.items() for run in own.values()]
    if len({run.summary.processor for *_, run in runs}) < 2:
        return []
    # A student's times include its teacher's, which may be from yet another machine.
    teachers = {run.root: _pace(run) for *_, run in runs if _pace(run)}
    paces = [_pace(run) or teachers.get(run.root, 0.0) for *_, run in runs]
    usual: dict[str, list[float]] = {}
    for (arm, game, _), pace in zip(runs, paces, strict=True):
        if arm == baseline and pace:
            usual.setdefault(game, []).append(pace)
    whole = True
    for (_, game, run), pace in zip(runs, paces, strict=True):
        if pace and game in usual:
            own = {"compression": run.summary.compression_pace}
            run.summary.seconds = {
                kind: seconds * fmean(usual[game]) / (own.get(kind) or pace)
                for kind, seconds in run.summary.seconds.items()
            }
        else:
            whole = False
    return [
        "The runs were not all timed on one kind of processor, so each training time is scaled by "
        f"how fast its run played validation frames, to the speed of {baseline}. That overstates "
        "the time of a network that acts faster."
        + ("" if whole else " Runs with no such frames keep their times, and do not compare.")
    ]


def _pace(run: Result) -> float:
    """The seconds of one validation frame, or 0 if they are not known."""
    seconds, frames = run.summary.seconds, run.summary.validation_frames
    return seconds.get("validation", 0.0) / frames if frames and "compression" not in seconds else 0
