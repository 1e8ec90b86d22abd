"""The flags that `sweep` and `tune` share."""

from growrl.cli.parsing import Parser, add_settings
from growrl.files import as_path
from growrl.studies.launch import Execution


def add_study_flags(parser: Parser, dry_run: str) -> None:
    parser.usage = f"{parser.prog} STUDY.toml [--out DIR] [options]"
    add = parser.add_argument
    add("study", type=as_path, metavar="STUDY.toml", help="the study file")
    add("-o", "--out", type=as_path, metavar="DIR", help="the study folder (default: runs/STUDY)")
    add("--dry-run", action="store_true", help=dry_run)
    add_settings(parser, Execution, title="where to run")
