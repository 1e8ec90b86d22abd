"""Reading a run's logs back."""

import csv
import json
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from growrl.errors import GrowrlError
from growrl.runs.folder import RunFolder


def read_columns(path: Path, *names: str) -> list[NDArray[np.float64]]:
    """The named numeric columns of a CSV log. An empty cell is NaN."""
    with path.open(encoding="utf-8-sig", newline="") as file:
        try:
            rows = csv.DictReader(file)
            cells = (float(row[name] or "nan") for row in rows for name in names)
            return list(np.fromiter(cells, np.float64).reshape(-1, len(names)).T)
        except (KeyError, ValueError, csv.Error):
            raise _altered(path) from None


def read_events(folder: RunFolder) -> list[dict[str, Any]]:
    """Each decision of the tracker, in order."""
    try:
        return [json.loads(line) for line in folder.events.read_bytes().splitlines() if line]
    except ValueError:
        raise _altered(folder.events) from None


def training_return(folder: RunFolder, frames: int) -> float | None:
    """The mean return of the training episodes that ended in the last tenth of `frames`."""
    ended, returns = read_columns(folder.episodes, "frame", "return")
    late = returns[ended > 0.9 * frames]
    return float(late.mean()) if len(late) else None


def binned_means(
    at: NDArray[np.float64], values: NDArray[np.float64], frames: int, bins: int
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """The centres of `bins` equal stretches of `frames`, and the mean of the values in each.

    Stretches that hold no value are left out.
    """
    counts, edges = np.histogram(at, bins, (0, frames))
    sums, _ = np.histogram(at, bins, (0, frames), weights=values)
    centres, used = (edges[1:] + edges[:-1]) / 2, counts > 0
    return centres[used], sums[used] / counts[used]


def _altered(path: Path) -> GrowrlError:
    return GrowrlError(f"{path} is not as the run wrote it. Put the original back, or delete it.")
