"""Tiny studies, cheap ways to run them, and folders of made-up results."""

import csv
import io
import json
import multiprocessing
import os
import signal
import sys
import time
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

from growrl.cli import main
from growrl.studies.folder import StudyFolder
from growrl.studies.records import ArmRecord, Entry, Manifest, Result, write_record
from growrl.studies.work import perform

MORTAL = "tests.studies.parts:Mortal-v0"
BRITTLE = "tests.studies.parts:Brittle"
WAIT_FOR_PAUSE = object()  # from a hook: hold the run until the study asks it to pause

# mlp:16 has 114 parameters on CartPole: 7 a unit, and 2 more.
SETTINGS = """
[settings]
recipe = "mlp"
backend = "torch"
network = "mlp:16"
frames = 800
learning_starts = 100
learning_rate = 0.004
batch_size = 16
update_every = 4
target_every = 10
replay_capacity = 500
validate_every = 50
validation_episodes = 2
test_episodes = 3
episode_limit = 50
"""
SHORT = SETTINGS.replace("frames = 800", "frames = 200").replace("starts = 100", "starts = 20")
SHORT = SHORT.replace("validate_every = 50", "validate_every = 40")
FIXED = 'schedule.trigger = "fixed"\nschedule.every = 2\nschedule.tries = 1\n'
SWEEP = f"""
games = ["CartPole-v1"]
seeds = 2
branch_at = 300
{SETTINGS}
[arms.grown]
size = "50%"
schedule.plan = ["dendrites", "prune"]
{FIXED}
controls = ["dense", "no-dendrites", "scratch"]

[scratch]
shapes = ["mlp:8", "mlp:4x4"]
learning_rates = [1e-5, 0.01]
"""


class Ended(NamedTuple):
    status: int
    text: str
    tasks: list


class InlineWorkers:
    """One worker inside this process, which spares each test a process's start."""

    def __init__(self, hook):
        self.tasks, self._hook = [], hook

    def capacity(self):
        return 1

    def run(self, task, pause_at):
        self.tasks.append(task)

        def listen(frame):
            if self._hook(task, frame) is WAIT_FOR_PAUSE:
                while not pause_at(frame):
                    time.sleep(0.01)
            return pause_at(frame)

        return perform(task, listen)

    def close(self):
        pass


@contextmanager
def inline(workers):
    with (
        patch("growrl.studies.launch.LocalWorkers", lambda _: workers),
        # Studies read neither, and each takes longer than a tiny run's training.
        patch("growrl.runs.results.plot_curves"),
        patch("growrl.surgery.dormant_share", return_value={}),
    ):
        yield


def command(*words):
    """Run `growrl WORDS` as it is."""
    text = io.StringIO()
    with redirect_stdout(text), redirect_stderr(text):
        status = main([str(word) for word in words])
    return Ended(status, text.getvalue(), [])


def growrl(*words, hook=lambda task, frame: None):
    """Run `growrl WORDS` on an inline worker. `hook` hears of each frame count of each task."""
    workers = InlineWorkers(hook)
    with inline(workers):
        return command(*words)._replace(tasks=workers.tasks)


def study(kind, folder, text, *flags, run=growrl, **options):
    """Write `text` beside `folder`, and sweep or tune it there."""
    path = folder.with_suffix(".toml")
    path.write_text(text, encoding="utf-8")
    return run(kind, path, "--out", folder, *flags, **options)


def in_process(*words, die_in_run=None, barrier=None):
    """Start `growrl WORDS` in a process of its own.

    It is killed at frame 600 of its `die_in_run`th run, or waits at `barrier` in its first.
    """
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["growrl.runs.launch", "minatar.gym", "torch._dynamo"])
    process = context.Process(target=_process, args=(words, die_in_run, barrier), daemon=True)
    process.start()
    return process


def _process(words, die_in_run, barrier):
    runs = {}

    def hook(task, frame):
        if barrier and not runs:
            barrier.wait(timeout=300)
        if runs.setdefault(task.out, len(runs) + 1) == die_in_run and frame >= 600:
            os.kill(os.getpid(), signal.SIGKILL)

    ended = growrl(*words, hook=hook)
    print(ended.text)
    sys.exit(ended.status)


def manifest(folder):
    return StudyFolder(folder).read_manifest()


def results(folder):
    """By arm, game and seed: each finished run's result, without its wall-clock figures."""
    found = {}
    for entry in manifest(folder).runs:
        path = folder / "results" / f"{entry.key}.json"
        if path.exists():
            result = json.loads(path.read_text()) | {"key": entry.key}
            del result["summary"]["seconds"], result["summary"]["frames_per_second"]
            result["summary"].pop("compression_pace", None)
            found[entry.arm, entry.game, entry.seed] = result
    return found


def policies(folder):
    return {
        cell: (folder / "runs" / result["key"] / "policy.safetensors").read_bytes()
        for cell, result in results(folder).items()
    }


def sheet(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def made_up(path: Path, returns, *, paired=(), first_seed=0, controls=None, changes=None):
    """A study folder from `{arm: {game: returns}}`. Each arm is half the size of the one before.

    The `paired` arms share the first arm's checkpoints. `changes` go into an arm's summaries.
    Arms called `X large` and `X small` are one method.
    """
    folder, arms, entries = StudyFolder(path), [], []
    for place, (arm, games) in enumerate(returns.items()):
        own = (changes or {}).get(arm, {})
        definition = dict.fromkeys(games, f"{arm}{own}")
        method = arm.removesuffix(" large").removesuffix(" small")
        roles = (controls or {}).get(arm, {})
        arms.append(ArmRecord(name=arm, definition=definition, controls=roles, method=method))
        for game, scores in games.items():
            for seed, score in enumerate(scores, first_seed):
                key, size = f"{game}-{seed}-{place}", 64_000 >> place
                summary = {"frames": 1000, "parameters": size, "macs": size, "policy_bytes": size}
                summary["seconds"] = {"training": 9 + place, "restructuring": 1, "checkpoints": 5}
                summary |= {"test_episodes": 100, "test_return_mean": score, "test_return_sem": 1}
                result = Result(
                    root=f"{game}-{seed}-0" if arm in paired else key,
                    settings={},
                    summary=summary | own,
                    validation_return=score,
                    curve=[(500, score / 2), (1000, score)],
                    growth=[],
                    defaults=3,
                    marks=[(500, "prune")] if place else [],
                )
                write_record(folder.result_path(key), result)
                entries.append(Entry(arm=arm, game=game, seed=seed, key=key))
    baseline = next(iter(returns))
    write_record(
        folder.manifest, Manifest(title="made up", baseline=baseline, arms=arms, runs=entries)
    )
    return path
