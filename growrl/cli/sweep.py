"""Run every arm of a study file on every game and seed.

Run it again to go on: what is done is skipped, and what was cut short resumes.
"""

import argparse

from growrl.cli.parsing import Parser
from growrl.cli.study import add_study_flags, conclude, prepare, running
from growrl.cli.tables import print_table
from growrl.runs.toml_files import blame
from growrl.studies.folder import StudyFolder
from growrl.studies.spec import read_sweep
from growrl.studies.sweep import Sweep


def configure(parser: Parser) -> None:
    add_study_flags(parser, dry_run="check the file and list the runs; start and write nothing")


def run(arguments: argparse.Namespace) -> None:
    folder, spec = prepare(arguments), read_sweep(arguments.study)
    with blame(arguments.study):
        sweep = Sweep(spec, local=arguments.cluster is None)
    if arguments.dry_run:
        _list_runs(sweep, folder)
        return
    with running(arguments, folder) as runner:
        runner.drive(lambda: sweep.run(runner))
    conclude(folder, sweep.manifest)


def _list_runs(sweep: Sweep, folder: StudyFolder) -> None:
    rows, left, waiting = [], {}, 0
    for entry, job in sweep.listing():
        state, frames = "sized by other runs", ""
        if job is None:
            waiting += 1
        elif folder.done(job):
            state, frames = "done", f"{job.frames.start:,} to {job.frames.stop:,}"
        else:
            frame = folder.frame(job)
            state = "to do" if frame is None else f"at frame {frame:,}"
            frames = f"{job.frames.start:,} to {job.frames.stop:,}"
            left[job.key] = job.frames.stop - (frame or job.frames.start)
        rows.append([entry.arm, entry.game, str(entry.seed), frames, state, entry.key or ""])
    print_table(["arm", "game", "seed", "frames", "state", "run"], rows, left=6)
    more = f", and {waiting} that are sized by other runs" if waiting else ""
    print(f"\nTo do: {len(left)} runs of {sum(left.values()):,} frames in all{more}.")
