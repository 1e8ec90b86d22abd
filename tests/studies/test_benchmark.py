"""What a benchmark needs: size as an axis, `compress` as an arm, and an arm beside stored ones."""

import shutil
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import pytest

import growrl as package
from growrl.studies.folder import StudyFolder
from growrl.studies.report.comparisons import compare_all
from growrl.studies.report.evidence import read_evidence
from growrl.studies.sweep import plan_sweep
from growrl.studies.work import RunRequest, perform
from tests.studies.helpers import SHORT, command, growrl, policies, results, sheet, study

GAME = "CartPole-v1"
HEAD = f'games = "{GAME}"\nseeds = 1\n{SHORT}'
LESSONS = {"frames": 100, "steps": 20, "rounds": 1, "validation_episodes": 2}
COMPRESS = '[arms.compress]\nstrategy = "compress"\nsize = ["50%", 30]\n' + "".join(
    f"compress.{key} = {value}\n" for key, value in LESSONS.items()
)
BENCHMARK = f"{HEAD}[arms.dense]\n{COMPRESS}"

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def benchmark(tmp_path_factory):
    folder = tmp_path_factory.mktemp("benchmark") / "study"
    ended = study("sweep", folder, BENCHMARK)
    assert (ended.status, len(ended.tasks)) == (0, 3), ended.text
    return folder


@pytest.fixture
def committed(benchmark, out):
    """That study without its runs, in the working folder."""
    return shutil.copytree(benchmark, Path("stored"), ignore=shutil.ignore_patterns("runs"))


def test_a_list_of_sizes_is_one_method_under_every_strategy(out):
    strategies = ("static", "grow", "prune", "grow-prune", "start-small")
    arms = (f'[arms.{name}]\nstrategy = "{name}"\nsize = ["50%", 44]\n' for name in strategies)
    ended = study("sweep", out, f"{HEAD}{''.join(arms)}")
    assert ended.status == 0, ended.text
    evidence = read_evidence([out])
    assert evidence.methods == {name: [f"{name} 50%", f"{name} 44"] for name in strategies}
    for larger, smaller in evidence.methods.values():
        assert (
            30 < evidence.parameters(smaller, GAME) <= 44 < evidence.parameters(larger, GAME) <= 57
        )
    found = results(out)
    plain = found["static 44", GAME, 0]
    assert (plain["settings"]["network"], plain["marks"]) == ("mlp:6", [])
    assert found["start-small 44", GAME, 0]["settings"]["schedule"]["max_parameters"] == 44


@pytest.mark.parametrize("strategy", ["static-sparse", "set", "rigl", "gradual"])
def test_a_published_method_takes_each_size_as_its_target(out, strategy):
    Path("a.toml").write_text(f'{HEAD}[arms.a]\nstrategy = "{strategy}"\nsize = ["50%", 44]')
    jobs = [job for _, job in plan_sweep(Path("a.toml")).listing()]
    assert [job.settings.schedule.target_parameters for job in jobs] == [57, 44]


def test_arms_that_are_named_by_their_size_are_one_method_and_so_are_their_controls(out):
    arm = '[arms."cut {0}"]\nstrategy = "prune"\nsize = "{0}"\ncontrols = "scratch"\n'
    Path("a.toml").write_text(HEAD + arm.format("50%") + arm.format("25%"))
    methods = [arm.method for arm in plan_sweep(Path("a.toml")).manifest.arms]
    assert methods == ["cut", "cut", "cut, scratch", "cut, scratch"]


def test_a_compress_arm_is_growrl_compress_on_the_dense_run_with_all_frames_counted(benchmark, out):
    dense, student = (results(benchmark)[arm, GAME, 0] for arm in ("dense", "compress 50%"))
    teacher, file = benchmark / "runs" / dense["key"], out.with_suffix(".safetensors")
    alone = package.compress(teacher, out=file, target_parameters=57, progress=False, **LESSONS)
    assert policies(benchmark)["compress 50%", GAME, 0] == file.read_bytes()
    assert student["summary"]["frames"] == 200 + alone.teaching_frames == 320
    assert student["summary"]["parameters"] == alone.students[0].size.parameters <= 57
    assert student["summary"]["test_return_mean"] == alone.student_test.mean
    evidence = read_evidence([benchmark])
    assert evidence.runs("compress 50%", GAME)[0].summary.compression_pace > 0
    comparison = compare_all(evidence)["compress 50%", "dense"]
    assert comparison.pairing == "paired" and comparison.costs["training_time"] > 1

    assert growrl("report", benchmark, "--out", out).status == 0
    text = (out / "methods.tex").read_text()
    assert "strategy = compress" in text and "compress.rounds = 1" in text


def test_a_teacher_that_is_an_arm_is_listed_once(out):
    Path("a.toml").write_text(BENCHMARK)
    listed = [entry.arm for entry, _ in plan_sweep(Path("a.toml")).listing()]
    assert listed == ["dense", "compress 50%", "compress 30"]


def test_a_compress_arm_reports_how_far_it_is_and_ignores_a_pause(benchmark, out, monkeypatch):
    clock = SimpleNamespace(monotonic=count(step=10).__next__)  # The estimate is one of time.
    monkeypatch.setattr("growrl.compression.progress.time", clock)
    dense, heard = results(benchmark)["dense", GAME, 0], []
    teacher, given = benchmark / "runs" / dense["key"], LESSONS | {"target_parameters": 57}
    task = RunRequest(dense["settings"], out, teacher, compress=given, frames=range(200, 320))
    assert perform(task, lambda frame: heard.append(frame) or True).findings
    assert 200 <= min(heard) < 260 < max(heard) <= 320


def test_a_teacher_that_is_gone_is_trained_again_and_its_result_stays(benchmark, committed):
    assert growrl("sweep", committed / "study.toml", "--out", committed).tasks == []
    student = StudyFolder(committed).result_path(results(committed)["compress 30", GAME, 0]["key"])
    student.unlink()
    before = {path: path.read_bytes() for path in committed.glob("results/*")}
    ended = growrl("sweep", committed / "study.toml", "--out", committed)
    assert (ended.status, len(ended.tasks)) == (0, 2), ended.text
    assert results(committed) == results(benchmark)
    assert all(path.read_bytes() == data for path, data in before.items())


def test_an_arm_runs_under_a_stored_studys_conditions_and_is_reported_with_it(committed, out):
    text = 'beside = "stored"\n[arms.mine]\ngamma = 0.5\ncontrols = "dense"'
    assert "To do: 1 run of 200 frames" in study("sweep", out, text, "--dry-run").text
    assert "own folder" in study("sweep", committed, text).text
    ended = study("sweep", out, text)
    (task,) = ended.tasks
    assert (ended.status, task.settings["network"], task.settings["gamma"]) == (0, "mlp:16", 0.5)

    shutil.rmtree(committed)
    assert "relative to dense" in growrl("report", out).text
    rows = sheet(out / "report/runs.csv")
    assert [row["method"] for row in rows] == ["dense", "compress", "compress", "mine"]
    assert {row["state"] for row in rows} == {"finished"}


def test_beside_a_stored_study_all_arms_are_compared_on_the_games_that_were_run(out):
    games = f'games = ["{GAME}", "Acrobot-v1"]\nseeds = 1\n{SHORT}'
    assert study("sweep", Path("stored"), f"{games}[arms.dense]").status == 0
    text = f'beside = "stored"\ngames = "{GAME}"\n[arms.mine]\ngamma = 0.5'
    assert study("sweep", out, text).status == 0
    assert list(read_evidence([out]).results) == [("dense", GAME), ("mine", GAME)]


def test_a_stop_does_not_wait_for_a_compression(benchmark, out, monkeypatch):
    shutil.copytree(benchmark, out)
    text = BENCHMARK.replace("steps = 20", "steps = 1_000_000").replace('["50%", 30]', "30")

    def has_begun(_):
        return len(list(out.glob("runs/*"))) > 3

    monkeypatch.setattr("growrl.runs.display.Display.should_stop", has_begun)
    assert study("sweep", out, text, "--workers", 1, run=command).status == 130
