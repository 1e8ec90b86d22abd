"""Writing a run's checkpoints, thinning them out, and finding the newest that is whole."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from growrl.errors import DamagedFileError, GrowrlError
from growrl.runs.folder import RunFolder
from growrl.runs.toml_files import FORMAT
from growrl.storage import load_tree, save_tree

_KIND = "checkpoint"
_KEPT = 2  # the one before the latest stands in if the latest is damaged


def save_checkpoint(folder: RunFolder, frame: int, state: dict[str, Any], keep_all: bool) -> None:
    """Write the checkpoint of `frame`. Older ones go only after it is whole on the disk."""
    save_tree(folder.checkpoint_at(frame), state, kind=_KIND, version=FORMAT)
    if not keep_all:
        folder.thin_checkpoints(_KEPT, up_to=frame)


def load_checkpoint(path: Path) -> dict[str, Any]:
    state: dict[str, Any] = load_tree(path, kind=_KIND, version=FORMAT)
    return state


def load_newest(folder: RunFolder, notice: Callable[[str], None]) -> dict[str, Any]:
    """The newest whole checkpoint. `notice` hears of each damaged one that is passed over."""
    folder.require_run()
    for path in reversed(folder.checkpoints().values()):
        try:
            return load_checkpoint(path)
        except DamagedFileError:
            notice(f"{path} is damaged. Falling back to the checkpoint before it.")
    raise GrowrlError(
        f"Every checkpoint in {folder.checkpoint} is damaged. Restore one from a backup, or start "
        f"again with: growrl train --config '{folder.config}'"
    )
