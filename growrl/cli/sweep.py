"""Run every arm of a study file on every game and seed.

Run it again to go on: what is done is skipped, and what was cut short resumes.
"""

import argparse
from collections.abc import Iterator

from growrl.cli.parsing import Parser, given_settings
from growrl.cli.study import add_study_flags
from growrl.cli.tables import print_table
from growrl.runs.wording import counted
from growrl.studies.folder import StudyFolder
from growrl.studies.jobs import Job
from growrl.studies.launch import Execution, plan_sweep, sweep
from growrl.studies.sweep import Sweep


def configure(parser: Parser) -> None:
    add_study_flags(parser, dry_run="check the file and list the runs; start and write nothing")


def run(arguments: argparse.Namespace) -> None:
    given = given_settings(arguments)
    if arguments.dry_run:
        folder = StudyFolder.of(arguments.study, arguments.out)
        local = Execution(**given).cluster is None
        _list_runs(plan_sweep(arguments.study, folder, local=local), folder)
    else:
        sweep(arguments.study, out=arguments.out, **given)


def _missing_trunks(job: Job, folder: StudyFolder) -> Iterator[str]:
    while job.origin and not folder.done(job) and folder.frame(job) is None:
        job = job.origin
        yield job.key


def _list_runs(planned: Sweep, folder: StudyFolder) -> None:
    rows, left, waiting = [], {}, 0
    listing, needed = planned.listing(), set[str]()
    for _, job in listing:
        if job and not job.stop_at:
            needed.update(_missing_trunks(job, folder))
    for entry, job in listing:
        state, frames = "decided by other runs", ""
        if job is None:
            waiting += 1
        elif folder.done(job):
            state, frames = "done", f"{job.frames.start:,} to {job.frames.stop:,}"
        elif job.stop_at and job.key not in needed:
            state = "not needed"
        else:
            frame = folder.frame(job)
            state = "to do" if frame is None else f"at frame {frame:,}"
            frames = f"{job.frames.start:,} to {job.frames.stop:,}"
            left[job.key] = job.frames.stop - (frame or job.frames.start)
        rows.append([entry.arm, entry.game, str(entry.seed), frames, state, entry.key or ""])
    print_table(["arm", "game", "seed", "frames", "state", "run"], rows, left=6)
    more = f", and {waiting} decided by other runs" if waiting else ""
    print(f"\nTo do: {counted(len(left), 'run')} of {sum(left.values()):,} frames in all{more}.")
