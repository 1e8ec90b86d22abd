"""The `--out FILE` of the commands that write one file."""

import argparse
import os
from collections.abc import Sequence
from pathlib import Path

from growrl.cli.parsing import Parser, user_path
from growrl.errors import GrowrlError


def add_output(parser: Parser, help: str) -> None:
    parser.add_argument("-o", "--out", type=user_path, required=True, metavar="FILE", help=help)
    parser.add_argument("--overwrite", action="store_true", help="replace the file if it exists")


def check_output(arguments: argparse.Namespace, suffixes: Sequence[str]) -> str:
    """The suffix of `--out`, in lower case. Call it before the work, to refuse at once."""
    out: Path = arguments.out
    if out.is_dir():
        raise GrowrlError(f"{out} is a folder. Name a file, such as {out / f'name{suffixes[0]}'}.")
    if out.suffix.lower() not in suffixes:
        raise GrowrlError(
            f"--out must end in {' or '.join(suffixes)}, as in {out.with_suffix(suffixes[0])}."
        )
    if out.exists() and not arguments.overwrite:
        raise GrowrlError(f"{out} exists. Choose another name, or add --overwrite.")
    nearest = next(folder for folder in out.parents if folder.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
        cause = "is read-only" if nearest.is_dir() else "is not a folder"
        raise GrowrlError(f"Cannot write {out}: {nearest} {cause}. Give another --out.")
    return out.suffix.lower()
