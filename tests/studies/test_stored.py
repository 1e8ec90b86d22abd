"""Study folders that releases have written, which every later one must open. Never remake them."""

import json
import shutil
import sys
from pathlib import Path

import pytest

from growrl.studies.folder import StudyFolder
from growrl.studies.report.evidence import read_evidence
from growrl.studies.sweep import plan_sweep
from growrl.studies.tuning.search import TrialSearch
from tests.studies.helpers import growrl, manifest, results, sheet, study

ROOT = Path(__file__).parents[2]
FIXTURES = ROOT / "tests" / "fixtures"
RUNS = {
    "study-v1/sweep": 8,
    "study-v1/tuning": 3,
    "study-v2/strategies": 7,
    "study-v2/atari": 1,
    "study-v2/own": 5,
    "study-v2/tuning": 4,
}


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """A function that copies a fixture, and makes the copy the working folder."""

    def copy(name):
        monkeypatch.chdir(folder := shutil.copytree(FIXTURES / name, tmp_path / "stored"))
        return folder

    yield copy
    sys.modules.pop("stored_ideas", None)


@pytest.mark.parametrize("name", RUNS)
def test_it_reports_the_returns_that_it_holds(stored, name):
    folder = stored(name)
    assert growrl("report", folder).status == 0
    keys = [run["key"] for run in json.loads((folder / "study.json").read_text())["runs"]]
    held = [json.loads((folder / "results" / f"{key}.json").read_text()) for key in keys]
    shown = [float(row["test_return_mean"]) for row in sheet(folder / "report/runs.csv")]
    assert len(shown) == RUNS[name]
    assert sorted(shown) == pytest.approx(sorted(r["summary"]["test_return_mean"] for r in held))
    assert "stored_ideas" not in sys.modules


@pytest.mark.slow
def test_the_oldest_results_can_be_drawn(stored, drawn):
    assert growrl("report", stored("study-v1/sweep")).status == 0
    assert Path("report/curves.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
@pytest.mark.parametrize("name", RUNS)
def test_its_finished_runs_are_not_run_again(stored, name):
    if "atari" in name:
        pytest.importorskip("ale_py", reason="the atari extra is not installed")
    folder = stored(name)
    ended = growrl("tune" if "tuning" in name else "sweep", "study.toml", "--out", folder)
    assert (ended.status, ended.tasks) == (0, []), ended.text
    assert results(folder) == results(FIXTURES / name)


@pytest.mark.slow
@pytest.mark.parametrize(
    "folder", sorted(ROOT.glob("experiments/*/results/*/study.json")), ids=lambda p: p.parent.name
)
def test_the_projects_own_studies_count_as_done(folder, monkeypatch):
    monkeypatch.setattr("growrl.studies.design.Design.check", lambda *_: None)  # it takes longest
    source, folder = folder.parents[2] / f"{folder.parent.name}.toml", StudyFolder(folder.parent)
    if tuning := folder.read_manifest().tuning:
        search = TrialSearch(source, folder)
        known, dimensions = [], search.space.dimensions
        for trial in (trial for trial in tuning.trials if trial.state == "complete"):
            point = {k: dimensions[k].choices.get(v, v) for k, v in trial.settings.items()}
            known += [
                search.design.job(search.space.treatment("", point), *c) for c in search.cells
            ]
    else:
        planned = {(e.arm, e.game, e.seed): job for e, job in plan_sweep(source, folder).listing()}
        # A cell that has no job waits for the result of another run.
        known = [planned[cell] for cell in results(folder.path) if planned[cell]]
    assert known and all(map(folder.done, known))


@pytest.mark.slow
def test_the_benchmarks_stored_runs_are_those_of_todays_defaults(monkeypatch):
    monkeypatch.setattr("growrl.studies.design.Design.check", lambda *_: None)
    folder = StudyFolder(ROOT / "experiments/benchmark/results")
    listing = plan_sweep(ROOT / "experiments/benchmark/benchmark.toml", folder).listing()
    assert {job.key for _, job in listing} == {p.stem for p in folder.path.glob("results/*.json")}
    assert all(folder.done(job) for _, job in listing)


@pytest.mark.slow
def test_the_search_for_the_first_plan_also_starts_in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.setattr("growrl.studies.design.Design.check", lambda *_: None)
    search = TrialSearch(ROOT / "experiments/strategies/strategy.toml", StudyFolder(tmp_path))
    assert "schedule.sparsity" in search.space.dimensions


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("study-v2/atari", {"recipe": "atari"}),
        ("study-v2/strategies", {"recipe": "fast"}),
    ],
)
def test_a_new_seed_gets_the_defaults_that_its_study_began_with(
    stored, name, settings, monkeypatch
):
    monkeypatch.setattr("growrl.studies.design.Design.check", lambda *_: None)
    if "atari" in name:
        pytest.importorskip("ale_py", reason="the atari extra is not installed")
    folder = stored(name)
    Path("more.toml").write_text(Path("study.toml").read_text().replace("seeds = 1", "seeds = 2"))
    before = results(folder)
    for entry, job in plan_sweep(Path("more.toml"), StudyFolder(folder)).listing():
        if job and entry.seed == 1 and (old := before.get((entry.arm, entry.game, 0))):
            assert job.beginnings.edition == 2 and settings.items() <= job.identity.items()
            assert job.identity["schedule"]["plan"] == old["settings"]["schedule"]["plan"]


@pytest.mark.slow
def test_runs_without_a_fingerprint_count_as_done_until_their_code_is_next_edited(stored):
    folder = stored("study-v2/own")
    assert growrl("sweep", "study.toml", "--out", folder).tasks == []
    code = Path("stored_ideas.py")
    code.write_text(code.read_text().replace("3", "10"))
    assert len(growrl("sweep", "study.toml", "--out", folder).tasks) == 1
    assert read_evidence([folder]).parameters("own", "CartPole-v1") == 72
    assert results(folder)["own", "CartPole-v1", 0]["defaults"] == 2


def test_a_stored_study_takes_no_new_arm_that_is_one_of_its_runs(stored):
    folder = stored("study-v2/own")
    ended = study("sweep", folder, Path("study.toml").read_text() + "[arms.new]\nclip = 0.3")
    assert "'dense' and 'new' would be the same run" in ended.text


@pytest.mark.slow
@pytest.mark.parametrize(("name", "count"), [("study-v1/tuning", 3), ("study-v2/tuning", 4)])
def test_its_tuning_takes_another_trial(stored, name, count):
    folder = stored(name)
    text = Path("study.toml").read_text().replace(f"trials = {count}", f"trials = {count + 1}")
    Path("study.toml").write_text(text)
    assert growrl("tune", "study.toml", "--out", folder).status == 0
    before, after = (manifest(root).tuning.trials for root in (FIXTURES / name, folder))
    assert after[:count] == before
    assert [trial.state for trial in after[count:]] in (["complete"], ["pruned"])


@pytest.mark.slow
@pytest.mark.parametrize(("name", "size"), [("study-v1/tuning", 57), ("study-v2/tuning", 29)])
def test_its_winner_starts_a_run(tmp_path, name, size):
    winner = max((FIXTURES / name / "winners").glob("*.toml"))
    assert growrl("train", "--config", winner, "--out", tmp_path / "run").status == 0
    assert json.loads((tmp_path / "run" / "summary.json").read_text())["parameters"] <= size
