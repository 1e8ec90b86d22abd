"""Showing a run as it goes: a progress bar on a terminal, plain lines anywhere else."""

import time
from collections import deque
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from rich import progress as bars
from rich.console import Console

from growrl.runs.observer import Observer, Progress
from growrl.runs.settings import Settings

_BAR_SECONDS = 0.25
_LINE_SECONDS = 10.0


def plain_console() -> Console:
    """A console on which users' text stays text, and long paths stay on one line."""
    return Console(markup=False, highlight=False, emoji=False, soft_wrap=True)


def format_return(mean: float, sem: float | None) -> str:
    return f"{mean:.2f}" if sem is None else f"{mean:.2f} +/- {sem:.2f}"


def format_episodes(count: int) -> str:
    return "1 episode" if count == 1 else f"{count} episodes"


class RunDisplay(Observer):
    """Prints a run's decisions and progress. Close it before printing anything else."""

    def __init__(self, verbose: bool, stop_requested: Callable[[], bool]) -> None:
        self._verbose, self._stop_requested = verbose, stop_requested
        self._console = plain_console()
        self._bar = bars.Progress(
            bars.BarColumn(bar_width=None),
            bars.TextColumn("{task.description}", markup=False),
            bars.TimeRemainingColumn(compact=True),
            console=self._console,
            auto_refresh=False,
            expand=True,
        )
        self._task = self._bar.add_task("")
        self._live = self._console.is_terminal and not self._console.is_dumb_terminal
        self._shown: deque[tuple[float, int]] = deque(maxlen=20 if self._live else 1)

    def started(self, folder: Path, settings: Settings, backend: str, reason: str) -> None:
        self._console.print(
            f"Training {settings.network} on {settings.env} for {settings.frames:,} frames "
            f"(recipe {settings.recipe}, strategy {settings.strategy}, seed {settings.seed})\n"
            f"Backend: {backend} ({reason})\nFolder: {folder}"
        )

    def progressed(self, progress: Progress) -> None:
        now = time.monotonic()
        if not self._shown:
            self._shown.append((now, progress.frame))
            return
        waited = now - self._shown[-1][0]
        if waited < (_BAR_SECONDS if self._live else _LINE_SECONDS) and (
            progress.frame < progress.frames
        ):
            return
        then, frame = self._shown[0]
        self._shown.append((now, progress.frame))
        score = progress.validation_return
        score = progress.training_return if score is None else score
        status = (
            f"{(progress.frame - frame) / max(now - then, 1e-9):,.0f} frames/s, {progress.phase}, "
            f"{progress.parameters:,} parameters, return {'-' if score is None else f'{score:.1f}'}"
        )
        share = f"{min(1, progress.frame / progress.frames):.0%}"  # PPO finishes its last rollout
        if not self._live:
            self._console.print(f"frame {progress.frame:,} ({share}): {status}")
            return
        self._bar.start()
        self._bar.update(
            self._task,
            total=progress.frames,
            completed=progress.frame,
            description=f"{share} {status}",
            refresh=True,
        )

    def validated(self, row: Mapping[str, Any]) -> None:
        if self._verbose:
            score = format_return(row["return_mean"], row["return_sem"])
            source = (
                f"{row['episodes']} episodes" if row["episodes"] else "smoothed training return"
            )
            self._console.print(
                f"frame {row['frame']:,}: score {score} ({source}), dormant {row['dormant']}"
            )

    def decided(self, event: Mapping[str, Any]) -> None:
        if event["kind"] != "start":
            self._console.print(f"frame {event['frame']:,}: {event['kind']}: {event['reason']}")

    def testing(self, episodes: int) -> None:
        self.close()
        self._console.print(f"Testing the exported policy on {format_episodes(episodes)}")

    def notice(self, message: str) -> None:
        self._console.print(f"Note: {message}")

    def should_stop(self) -> bool:
        return self._stop_requested()

    def close(self) -> None:
        if self._bar.live.is_started:
            self._bar.stop()
