"""A run's logs. Each is only appended to, and can be cut back to where a checkpoint saw it."""

import csv
import io
import json
import os
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from growrl.agents.episodes import Episode
from growrl.files import write_atomically
from growrl.runs.folder import RunFolder
from growrl.runs.observer import Observer

_EPISODE_COLUMNS = ("frame", "episode", "return", "length")
_VALIDATION_COLUMNS = (
    *("frame", "return_mean", "return_sem", "episodes", "validation_frames"),
    *("phase", "parameters", "macs", "dormant"),
)


def rewind_logs(
    source: RunFolder, positions: Mapping[str, int], to: RunFolder, observer: Observer
) -> None:
    """Give `to` the logs of `source` up to `positions`. `observer` hears of lost entries.

    Text logs are measured in lines, so that an editor's line endings do no harm.
    """
    for name, path in source.logs.items():
        data = path.read_bytes() if path.exists() else b""
        if name == "tensorboard":
            # A torn record would hide all that follow it, so a short file starts afresh.
            whole = len(data) >= positions[name]
            kept = data[: positions[name]] if whole else b""
        else:
            lines = data.removeprefix(b"\xef\xbb\xbf").splitlines()[: positions[name]]
            whole, kept = len(lines) == positions[name], b"".join(row + b"\n" for row in lines)
        if not whole:
            observer.notice(f"{path} has lost entries. Training goes on, and the log has a gap.")
        if kept != data or to is not source:
            write_atomically(to.logs[name], kept)


class Logs:
    """Appends to episodes.csv, validations.csv, events.jsonl and the TensorBoard file."""

    def __init__(self, folder: RunFolder) -> None:
        folder.tensorboard.parent.mkdir(exist_ok=True)
        paths = folder.logs
        self._files = {name: path.open("ab") for name, path in paths.items()}
        self._board = RecordWriter(self._files["tensorboard"])
        self._lines = {name: path.read_bytes().count(b"\n") for name, path in paths.items()}
        if not self._lines["episodes"]:
            self._append_row("episodes", _EPISODE_COLUMNS)
        if not self._lines["validations"]:
            self._append_row("validations", _VALIDATION_COLUMNS)
        if not self._files["tensorboard"].tell():
            self._append_record(Event(file_version="brain.Event:2"))

    def episode(self, number: int, episode: Episode) -> None:
        self._append("episodes", f"{episode.frame},{number},{episode.score!r},{episode.length}\n")

    def validation(self, row: Mapping[str, Any]) -> None:
        self._append_row("validations", [row[column] for column in _VALIDATION_COLUMNS])

    def event(self, event: Mapping[str, Any]) -> None:
        self._append("events", json.dumps(event) + "\n")

    def scalars(self, frame: int, figures: Mapping[str, float]) -> None:
        values = [Summary.Value(tag=tag, simple_value=value) for tag, value in figures.items()]
        self._append_record(Event(step=frame, summary=Summary(value=values)))

    def flush(self) -> None:
        for file in self._files.values():
            file.flush()

    def positions(self) -> dict[str, int]:
        """Where each log ends, once all of it is on the disk."""
        self.flush()
        for file in self._files.values():
            os.fsync(file.fileno())
        return {**self._lines, "tensorboard": self._files["tensorboard"].tell()}

    def close(self) -> None:
        for file in self._files.values():
            with suppress(OSError):  # a full disk: whatever a checkpoint counts on is written
                file.close()

    def _append(self, name: str, line: str) -> None:
        self._files[name].write(line.encode())
        self._lines[name] += 1

    def _append_row(self, name: str, cells: Iterable[object]) -> None:
        line = io.StringIO()
        csv.writer(line, lineterminator="\n").writerow(cells)
        self._append(name, line.getvalue())

    def _append_record(self, event: Any) -> None:
        event.wall_time = time.time()
        self._board.write(event.SerializeToString())
