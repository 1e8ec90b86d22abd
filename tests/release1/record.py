"""Wrote tests/fixtures/release-1 and the half-finished fixtures. Never run it on later code.

To add a scenario, copy this folder and tests/fixtures/release-1 into a checkout of commit 487fffd,
and run `python -m tests.release1.record` there. It uses that commit's internals to stop runs.
"""

import json
import shutil
import tempfile
from importlib import import_module
from pathlib import Path

import growrl
from growrl import cli
from growrl.errors import InterruptedWorkError
from growrl.runs import launch
from growrl.runs.observer import Observer
from growrl.runs.recipes import resolve
from growrl.runs.toml_files import read_settings
from tests.release1 import scenarios
from tests.release1.helpers import FIXTURES, RECORDED, Loop, read_json, succeed
from tests.studies.helpers import FIXED, SETTINGS, in_process

HALF = FIXTURES / "half-finished-v1"
SWEEP = f"""games = ["CartPole-v1"]
seeds = 1
branch_at = 300
{SETTINGS}checkpoint_every = 500

[arms.dense]

[arms.grown]
size = "50%"
schedule.plan = ["dendrites", "prune"]
{FIXED}
[arms.masked]
schedule.plan = ["sparsify"]
"""
TUNING = f"""games = ["CartPole-v1"]
seeds = 1
{SETTINGS}checkpoint_every = 500
schedule.distill_steps = 5
schedule.distill_states = 256

[tune]
size = "50%"
trials = 3
stop_early = false
winners = 0
"""


def write(name, value):
    """As JSON, with a line for each entry."""
    lines = [f"{json.dumps(key)}: {json.dumps(entry)}" for key, entry in value.items()]
    (RECORDED / f"{name}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


def flags(name):
    """Each flag of a command, with a value if it takes one."""
    parser = cli.Parser()
    import_module(f"growrl.cli.{name}").configure(parser)
    return [
        [flag] if action.nargs == 0 else [flag, next(iter(action.choices or ["1"]))]
        for flag, action in parser._option_string_actions.items()
        if action.dest != "help"
    ]


def record_trackers():
    for name, (schedule, means, saved_at) in scenarios.HALF_FINISHED.items():
        loop = Loop(schedule)
        scenarios.play(loop, means[:saved_at])
        loop.tracker.save(HALF / f"{name}.safetensors")
        scenarios.play(loop, means[saved_at:])
        yield name, scenarios.outcome(loop)


class StopAt450(Observer):
    frame = 0

    def progressed(self, progress):
        self.frame = progress.frame

    def should_stop(self):
        return self.frame >= 450


def record_run(scratch):
    try:
        launch.start(resolve(read_settings(RECORDED / "run.toml")), HALF / "run", StopAt450())
    except InterruptedWorkError:
        min((HALF / "run" / "checkpoint").iterdir()).unlink()
    whole = shutil.copytree(HALF / "run", scratch / "run")
    succeed("train", "--resume", whole)
    events = map(json.loads, (whole / "events.jsonl").read_text().splitlines())
    summary = read_json(whole / "summary.json")
    keys = ("frame", "kind", "step", "phase", "parameters")
    return {
        "events": [{key: e[key] for key in keys if key in e} for e in events],
        "summary keys": list(summary),
    }


def record_study(kind, text, die_in_run, scratch):
    """Kill the study in mid-run, and keep only the run folders that it still needs."""
    source, folder = scratch / f"{kind}.toml", HALF / kind
    source.write_text(text)
    in_process(kind, source, "--out", folder, die_in_run=die_in_run).join()
    (folder / ".gitignore").unlink()
    for result in (folder / "results").iterdir():
        shutil.rmtree(folder / "runs" / result.stem)
    for run in (folder / "runs").iterdir():
        for older in sorted((run / "checkpoint").iterdir())[:-1]:
            older.unlink()


def main(scratch):
    shutil.rmtree(HALF, ignore_errors=True)
    HALF.mkdir()
    write("flags", {name: flags(name) for name in cli.COMMANDS})
    write("defaults", growrl.Schedule().model_dump(mode="json", exclude={"plan"}))
    write("operations", {name: scenarios.operate(name) for name in scenarios.OPERATIONS})
    write("plans", {name: scenarios.follow(*plan) for name, plan in scenarios.PLANS.items()})
    write("trackers", dict(record_trackers()))
    write("run", record_run(scratch))
    write("keys", scenarios.dry_run(RECORDED / "keys.toml", scratch))
    record_study("sweep", SWEEP, 3, scratch)
    record_study("tune", TUNING, 2, scratch)
    for lock in HALF.rglob(".lock"):
        lock.unlink()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
