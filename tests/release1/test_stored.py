"""Work that release 1 left half finished goes on, and what it finished is not run again."""

import json
import shutil
from pathlib import Path

import pytest

from tests.release1 import scenarios
from tests.release1.helpers import (
    FIXTURES,
    RECORDED,
    Loop,
    assert_holds,
    read_json,
    recorded,
    succeed,
)

HALF = FIXTURES / "half-finished-v1"
EXPERIMENTS = Path(__file__).parents[2] / "experiments"


def mark(run):
    """Alter the first episode in the log, so that a run which starts afresh gives itself away."""
    log = run / "episodes.csv"
    header, first, rest = log.read_bytes().split(b"\n", 2)
    marked = header + b"\n0" + first[1:]
    log.write_bytes(marked + b"\n" + rest)
    return marked


@pytest.mark.parametrize(
    ("name", "phase"), [("growth-phase", "growth"), ("between-stages", "normal")]
)
def test_a_tracker_file_finishes_its_plan(name, phase):
    schedule, means, saved_at = scenarios.HALF_FINISHED[name]
    loop = Loop(schedule, validation=saved_at)
    loop.tracker.load(HALF / f"{name}.safetensors")
    assert (loop.tracker.phase, loop.tracker.complete) == (phase, False)
    scenarios.play(loop, means[saved_at:])
    assert loop.tracker.complete
    assert_holds(scenarios.outcome(loop), recorded("trackers")[name])


@pytest.mark.slow
def test_a_run_with_an_open_try_resumes_to_its_end(tmp_path):
    run = shutil.copytree(HALF / "run", tmp_path / "run")
    marked = mark(run)
    succeed("train", "--resume", run)
    events = [json.loads(line) for line in (run / "events.jsonl").read_text().splitlines()]
    expected = recorded("run")
    # A play-off is held only if the best network is not the latest, which rounding can decide.
    assert_holds(
        *([e for e in log if e["kind"] != "playoff"] for log in (events, expected["events"]))
    )
    summary = read_json(run / "summary.json")
    assert set(summary) >= set(expected["summary keys"])
    assert (summary["frames"], summary["parameters"], summary["plan_complete"]) == (1200, 400, True)
    assert (run / "episodes.csv").read_bytes().startswith(marked)


@pytest.mark.parametrize("kind", ["sweep", "tune"])
@pytest.mark.slow
def test_a_killed_study_finishes_and_runs_nothing_twice(tmp_path, kind):
    folder = shutil.copytree(HALF / kind, tmp_path / kind)
    finished = {path: path.read_bytes() for path in (folder / "results").iterdir()}
    (begun,) = (run for run in (folder / "runs").iterdir() if "-to-" not in run.name)
    marked = mark(begun)

    succeed(kind, folder / "study.toml", "--out", folder, "--workers", 1)

    assert finished and all(path.read_bytes() == held for path, held in finished.items())
    assert not any((folder / "runs" / path.stem).exists() for path in finished)
    assert (begun / "episodes.csv").read_bytes().startswith(marked)
    assert read_json(folder / "results" / f"{begun.name}.json")["summary"]["frames"] == 800
    assert len(list((folder / "results").iterdir())) == 3
    if kind == "tune":
        states = [trial["state"] for trial in read_json(folder / "study.json")["tuning"]["trials"]]
        assert states == ["complete", "interrupted", "complete", "complete"]


@pytest.mark.slow
def test_recipes_strategies_and_steps_keep_their_run_keys(tmp_path):
    """In a folder that release 1 began. In a new one, `grow` gets twin verdicts."""
    shutil.copytree(FIXTURES / "grow-study-v1/results", tmp_path / "results")
    assert scenarios.dry_run(RECORDED / "keys.toml", tmp_path) == recorded("keys")


COMPLETE = [
    study.parent
    for study in sorted(EXPERIMENTS.glob("*/results/*/study.toml"))
    if study.parent.name != "baseline" and not read_json(study.with_suffix(".json"))["tuning"]
]


@pytest.mark.slow
@pytest.mark.parametrize("folder", COMPLETE, ids=lambda folder: folder.name)
def test_a_committed_study_has_nothing_to_do(folder):
    runs = scenarios.dry_run(folder / "study.toml", folder)
    assert runs["done"] and not runs["to do"]


@pytest.mark.slow
def test_the_partly_run_study_finds_its_runs(tmp_path):
    """Only on Breakout, on which the most arms have run, since each game takes a second."""
    folder, study = EXPERIMENTS / "recipes/results/baseline", tmp_path / "baseline.toml"
    text = (EXPERIMENTS / "recipes/baseline.toml").read_text(encoding="utf-8")
    study.write_text(text.replace('games = ["asterix", "breakout", ', 'games = ["breakout"] # '))
    held = sorted(path.stem for path in (folder / "results").glob("breakout-*"))
    assert held and scenarios.dry_run(study, folder)["done"] == held
