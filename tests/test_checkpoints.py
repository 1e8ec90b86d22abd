"""The policies in checkpoints/ are what the experiments say that they are."""

import statistics
from pathlib import Path

import pytest

from experiments import compression
from growrl.agents.names import GAMES
from growrl.runs.recipes import resolve
from growrl.runs.scoring import evaluate
from growrl.runs.toml_files import read_settings
from growrl.runtime import load_policy
from growrl.studies.report.evidence import gather

ROOT = Path(__file__).parents[1]


def assert_scores_what_it_says(path, game):
    # Another processor may round a near tie the other way, which changes that episode. The games
    # with long episodes play only a quarter of them, which doubles the standard error.
    episodes, errors = (100, 1) if game in ("asterix", "breakout") else (25, 4)
    test = load_policy(path).info["test"]
    tolerance = errors * test["return_sem"]
    found = evaluate(path, episodes=episodes).mean
    assert found == pytest.approx(test["return_mean"], abs=tolerance)


@pytest.mark.parametrize("game", GAMES)
def test_a_checkpoint_is_the_median_seed_and_scores_what_it_says(game):
    path = ROOT / "checkpoints" / f"{game}.safetensors"
    policy, settings = load_policy(path), resolve(read_settings(path.with_suffix(".toml")))
    runs = gather([ROOT / "experiments" / "results" / "final"]).runs("grow-prune 5%", game)
    summary, stated = runs[settings.seed].summary, policy.info["test"]["return_mean"]
    median = statistics.median_low(run.summary.test_return_mean for run in runs.values())
    assert stated == summary.test_return_mean == median
    assert policy.parameters <= 0.05 * summary.start_parameters
    assert_scores_what_it_says(path, game)


@pytest.mark.parametrize("game", GAMES)
def test_a_teacher_is_the_median_seed_and_scores_what_it_says(game):
    path = ROOT / "checkpoints" / "teachers" / f"{game}.safetensors"
    kept = sorted(ROOT.glob(f"experiments/results/teachers/{game}-seed?.safetensors"))
    returns = [load_policy(each).info["test"]["return_mean"] for each in kept]
    teacher = load_policy(path)
    assert (len(returns), teacher.dtype) == (3, "float16")
    assert teacher.info["test"]["return_mean"] == statistics.median(returns)
    assert_scores_what_it_says(path, game)


@pytest.mark.parametrize("game", GAMES)
def test_a_student_has_a_hundredth_of_its_teacher_and_scores_what_the_table_says(game):
    path = ROOT / "checkpoints" / f"{game}-1-percent.safetensors"
    student, teacher = load_policy(path), load_policy(path.parent / f"teachers/{game}.safetensors")
    key = (game, str(teacher.info["seed"]), "1% parameters")
    [row] = [row for row in compression.stored() if tuple(row.values())[:3] == key]
    assert student.info["test"]["return_mean"] == float(row["return"])
    assert student.parameters <= teacher.parameters / 100
    assert_scores_what_it_says(path, game)


def test_the_pong_student_wins():
    path = ROOT / "checkpoints" / "pong.safetensors"
    assert load_policy(path).parameters <= 1000
    test = evaluate(path, episodes=2)
    assert test.protocol.epsilon == 0.01 and max(test.returns) >= 17
