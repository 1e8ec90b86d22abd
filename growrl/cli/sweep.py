"""Run every arm of a study file on every game and seed.

Run it again to go on: what is done is skipped, and what was cut short resumes.
"""

import argparse

from growrl.cli.parsing import Parser, add_settings, given_settings
from growrl.cli.tables import print_table
from growrl.files import as_path
from growrl.runs.wording import counted
from growrl.studies.folder import StudyFolder
from growrl.studies.launch import Execution, sweep
from growrl.studies.progress import StudyProgress
from growrl.studies.sweep import Sweep, plan_sweep


def configure(parser: Parser) -> None:
    add_study_flags(parser, dry_run="check the file and list the runs; start and write nothing")


def add_study_flags(parser: Parser, dry_run: str) -> None:
    """The flags that `sweep` and `tune` share."""
    parser.usage = f"{parser.prog} STUDY.toml [--out DIR] [options]"
    add = parser.add_argument
    add("study", type=as_path, metavar="STUDY.toml", help="the study file")
    add("-o", "--out", type=as_path, metavar="DIR", help="the study folder (default: runs/STUDY)")
    add("--dry-run", action="store_true", help=dry_run)
    add_settings(parser, Execution, title="where to run")


def run(arguments: argparse.Namespace) -> None:
    given = given_settings(arguments)
    if arguments.dry_run:
        folder = StudyFolder.of(arguments.study, arguments.out)
        local = Execution(**given).cluster is None
        _list_runs(plan_sweep(arguments.study, folder, local=local), folder)
    else:
        sweep(arguments.study, out=arguments.out, **given)


def _list_runs(planned: Sweep, folder: StudyFolder) -> None:
    progress, rows = StudyProgress(folder), []
    planned.foresee(progress)
    for entry, job in planned.listing():
        frames = f"{job.frames.start:,} to {job.frames.stop:,}" if job else ""
        if job is None:
            state = "decided by other runs"
        elif folder.done(job):
            state = "done"
        elif job.key not in progress.left:
            state, frames = "not needed", ""
        else:
            state = "to do" if (frame := folder.frame(job)) is None else f"at frame {frame:,}"
        rows.append([entry.arm, entry.game, str(entry.seed), frames, state, entry.key or ""])
    print_table(["arm", "game", "seed", "frames", "state", "run"], rows, left=6)
    runs, left = len(progress.left) - len(progress.done), sum(progress.left.values())
    waiting = sum(not key for *_, key in rows)
    more = f", and {waiting} decided by other runs" if waiting else ""
    print(f"\nTo do: {counted(runs, 'run')} of {left:,} frames in all{more}.")
