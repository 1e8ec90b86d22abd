"""Reading a run's logs back. A damaged line is passed over, and a missing log is empty."""

import csv
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from growrl.runs.folder import RunFolder

COLUMNS = {
    "episodes.csv": ("frame", "episode", "return", "length"),
    "validations.csv": (
        *("frame", "return_mean", "return_sem", "episodes", "validation_frames"),
        *("phase", "parameters", "macs", "dormant"),
    ),
}
_WORDS = ("phase", "dormant")
_EVENT_KEYS = {"frame", "kind", "phase", "parameters"}


def read_entries(path: Path) -> Iterator[tuple[bytes, dict[str, Any]]]:
    """Each whole entry of a log, with its line. An empty number in a CSV log is NaN."""
    data = path.read_bytes() if path.exists() else b""
    for line in data.removeprefix(b"\xef\xbb\xbf").splitlines(keepends=True):
        try:
            entry = _row(line, COLUMNS[path.name]) if path.name in COLUMNS else _event(line)
        except (ValueError, csv.Error, RecursionError):
            continue
        yield line.rstrip(b"\r\n") + b"\n", entry


def read_columns(path: Path, *names: str) -> list[NDArray[np.float64]]:
    """The named numeric columns of a CSV log."""
    cells = (entry[name] for _, entry in read_entries(path) for name in names)
    return list(np.fromiter(cells, np.float64).reshape(-1, len(names)).T)


def read_events(folder: RunFolder) -> list[dict[str, Any]]:
    """Each decision of the tracker, in order."""
    return [entry for _, entry in read_entries(folder.events)]


def _event(line: bytes) -> dict[str, Any]:
    event = json.loads(line)
    if not isinstance(event, dict) or not event.keys() >= _EVENT_KEYS:
        raise ValueError("it is no event of a run")
    return event


def _row(line: bytes, columns: tuple[str, ...]) -> dict[str, Any]:
    if not line.endswith((b"\n", b"\r")):
        raise ValueError("its last cell may have been cut short")
    cells = zip(columns, next(csv.reader([line.decode()])), strict=True)
    return {name: cell if name in _WORDS else float(cell or "nan") for name, cell in cells}
