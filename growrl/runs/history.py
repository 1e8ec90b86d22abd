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


def _altered(path: Path) -> GrowrlError:
    return GrowrlError(f"{path} is not as the run wrote it. Put the original back, or delete it.")
