"""Run every arm of a study file on every game and seed.

Run it again to go on: what is done is skipped, and what was cut short resumes.
"""

import argparse
from collections.abc import Iterator

from growrl.cli.parsing import Parser
from growrl.cli.study import add_study_flags, conclude, prepare, running
from growrl.cli.tables import print_table
from growrl.errors import within
from growrl.studies.folder import StudyFolder
from growrl.studies.jobs import Job
from growrl.studies.report.wording import counted
from growrl.studies.spec import read_sweep
from growrl.studies.sweep import Sweep


def configure(parser: Parser) -> None:
    add_study_flags(parser, dry_run="check the file and list the runs; start and write nothing")


def run(arguments: argparse.Namespace) -> None:
    folder, spec = prepare(arguments), read_sweep(arguments.study)
    with within(arguments.study):
        sweep = Sweep(spec, local=arguments.cluster is None)
    folder.require_kind(tuning=False)
    if arguments.dry_run:
        _list_runs(sweep, folder)
        return
    with running(arguments, folder) as runner:
        folder.keep_source(arguments.study)
        runner.drive(lambda: sweep.run(runner))
    conclude(folder, sweep.manifest)


def _missing_trunks(job: Job, folder: StudyFolder) -> Iterator[str]:
    while job.origin and not folder.done(job) and folder.frame(job) is None:
        job = job.origin
        yield job.key


def _list_runs(sweep: Sweep, folder: StudyFolder) -> None:
    rows, left, waiting = [], {}, 0
    listing, needed = sweep.listing(), set[str]()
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
