"""Study folders of format 1, which every later release must open. Never regenerate them."""

import json
import shutil
from pathlib import Path

import pytest

from tests.studies.helpers import growrl, manifest, results, sheet

STORED = Path(__file__).parents[1] / "fixtures" / "study-v1"


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(STORED, tmp_path / "stored")


@pytest.mark.parametrize(("name", "runs"), [("sweep", 8), ("tuning", 3)])
def test_it_reports_the_returns_that_it_holds(stored, name, runs):
    assert growrl("report", stored / name).status == 0
    keys = [run["key"] for run in json.loads((STORED / name / "study.json").read_text())["runs"]]
    held = [json.loads((STORED / name / "results" / f"{key}.json").read_text()) for key in keys]
    shown = [float(row["test_return_mean"]) for row in sheet(stored / name / "report/runs.csv")]
    assert len(shown) == runs
    assert sorted(shown) == pytest.approx(sorted(r["summary"]["test_return_mean"] for r in held))


@pytest.mark.parametrize(("command", "name"), [("sweep", "sweep"), ("tune", "tuning")])
def test_its_finished_runs_are_not_run_again(stored, command, name):
    ended = growrl(command, STORED / name / "study.toml", "--out", stored / name)
    assert (ended.status, ended.tasks) == (0, [])
    assert results(stored / name) == results(STORED / name)


def test_its_tuning_takes_another_trial(stored):
    source = stored / "more.toml"
    text = (STORED / "tuning" / "study.toml").read_text()
    source.write_text(text.replace("trials = 3", "trials = 4"))
    assert growrl("tune", source, "--out", stored / "tuning").status == 0
    before, after = (manifest(root / "tuning").tuning.trials for root in (STORED, stored))
    assert after[:3] == before
    assert len(after) == 4


def test_its_winner_starts_a_run(tmp_path):
    (winner,) = (STORED / "tuning" / "winners").iterdir()
    assert growrl("train", "--config", winner, "--out", tmp_path / "run").status == 0
    assert json.loads((tmp_path / "run" / "summary.json").read_text())["parameters"] <= 57
