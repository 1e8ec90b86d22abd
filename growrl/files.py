"""Paths that users give, and writing so that a crash or a full disk leaves the old file whole."""

import errno
import os
import sys
from pathlib import Path

from growrl.errors import GrowrlError

PathLike = str | os.PathLike[str]


def as_path(given: object) -> Path:
    """A user's path. Shells leave the `~` in `--out=~/runs` and in quotes as it is."""
    if not isinstance(given, str | os.PathLike) or not os.fspath(given).strip():
        raise GrowrlError(f"{given!r:.60} is not a path. Give the name of a file or a folder.")
    return Path(os.path.expanduser(given))  # noqa: PTH111 (pathlib's raises on ~nobody-here)


def search_working_folder() -> None:
    """As under `python -m`, a plug-in or an environment may live in the working folder."""
    if "" not in sys.path:
        sys.path.append("")


def check_output(out: Path, suffixes: tuple[str, ...], overwrite: bool) -> str:
    """The suffix of `out`, in lower case. Call it before the work, to refuse at once."""
    if out.is_dir():
        raise GrowrlError(f"{out} is a folder. Name a file, such as {out / f'name{suffixes[0]}'}.")
    if out.suffix.lower() not in suffixes:
        raise GrowrlError(
            f"--out must end in {' or '.join(suffixes)}, as in {out.with_suffix(suffixes[0])}."
        )
    if out.exists() and not overwrite:
        raise GrowrlError(f"{out} exists. Choose another name, or add --overwrite.")
    nearest = next(folder for folder in out.parents if folder.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
        cause = "is read-only" if nearest.is_dir() else "is not a folder"
        raise GrowrlError(f"Cannot write {out}: {nearest} {cause}. Give another --out.")
    return out.suffix.lower()


def write_atomically(path: PathLike, data: bytes) -> None:
    """Replace `path` with `data` in one step, creating its folder. Raises `OSError` on failure."""
    path = Path(path)
    if path.is_dir():
        raise IsADirectoryError(errno.EISDIR, "This is a folder; give a file's name", str(path))
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with partial.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        error.filename, error.filename2 = str(path), None
        raise
    finally:
        partial.unlink(missing_ok=True)
