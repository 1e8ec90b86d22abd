"""The policies in checkpoints/ are what the experiments say that they are."""

import json
import statistics
from pathlib import Path

import numpy as np
import pytest

from experiments.tables import study
from growrl import evaluate
from growrl.agents.names import GAMES
from growrl.runtime import load_policy
from tests.shipped import RECORDED, replay, shipped

ROOT = Path(__file__).parents[1]
ACTIONS = json.loads(RECORDED.read_text())


@pytest.mark.parametrize("name", [name for name in ACTIONS if "pendulum" not in name])
def test_a_shipped_policy_takes_its_recorded_actions(name):
    policy, actions = load_policy(ROOT / "checkpoints" / name), list(map(int, ACTIONS[name]))
    states = replay(policy, actions)
    # Another processor may round a near tie the other way.
    assert np.sum(policy.q_values(states).argmax(1) != actions) <= 1


@pytest.mark.parametrize("name", ["pendulum", "teachers/pendulum"])
def test_a_shipped_continuous_policy_takes_its_recorded_actions(name):
    policy = load_policy(ROOT / "checkpoints" / f"{name}.safetensors")
    rows = np.array(ACTIONS[f"{name}.safetensors"].split(), np.float32).reshape(-1, 4)
    np.testing.assert_allclose([policy.act(row[:3]) for row in rows], rows[:, 3:], atol=1e-4)


def test_the_pendulum_student_has_a_fiftieth_of_its_teacher_and_nearly_its_return():
    folder = ROOT / "checkpoints"
    student, teacher = (
        load_policy(f / "pendulum.safetensors") for f in (folder, folder / "teachers")
    )
    assert student.parameters <= teacher.parameters / 50
    assert student.info["test"]["return_mean"] > teacher.info["test"]["return_mean"] - 5 > -150


def test_every_shipped_policy_has_recorded_actions():
    assert sorted(ACTIONS) == sorted(shipped())


@pytest.mark.slow
@pytest.mark.parametrize("name", ["breakout", "breakout-1-percent", "teachers/breakout"])
def test_a_shipped_policy_scores_what_it_says(name):
    """On the game whose episodes are short. A near tie may send a few of them elsewhere."""
    path = ROOT / "checkpoints" / f"{name}.safetensors"
    test = load_policy(path).info["test"]
    assert evaluate(path).mean == pytest.approx(test["return_mean"], abs=test["return_sem"])


@pytest.mark.parametrize("game", GAMES)
def test_a_checkpoint_is_the_median_seed(game):
    policy = load_policy(ROOT / "checkpoints" / f"{game}.safetensors")
    runs = study("benchmark", "").runs("compress 6,600", game)
    summary, stated = runs[policy.info["seed"]].summary, policy.info["test"]["return_mean"]
    median = statistics.median_low(run.summary.test_return_mean for run in runs.values())
    assert stated == summary.test_return_mean == median
    assert policy.parameters <= 6600


@pytest.mark.parametrize("game", GAMES)
def test_a_teacher_is_the_median_seed(game):
    path = ROOT / "checkpoints" / "teachers" / f"{game}.safetensors"
    kept = sorted(ROOT.glob(f"experiments/compression/results/teachers/{game}-seed?.safetensors"))
    returns = [load_policy(each).info["test"]["return_mean"] for each in kept]
    teacher = load_policy(path)
    assert (len(returns), teacher.dtype) == (3, "float16")
    assert teacher.info["test"]["return_mean"] == statistics.median(returns)


@pytest.mark.parametrize(
    ("game", "share"), [*zip(GAMES, (1.09, 1.08, 1.02, 1.22, 0.87), strict=True)]
)
def test_a_student_has_a_hundredth_of_its_teacher_and_its_known_share_of_the_return(game, share):
    path = ROOT / "checkpoints" / f"{game}-1-percent.safetensors"
    student, teacher = load_policy(path), load_policy(path.parent / f"teachers/{game}.safetensors")
    own, teachers = student.info["test"], teacher.info["test"]
    assert (own["seed"], own["episodes"]) == (teachers["seed"], teachers["episodes"])
    assert own["return_mean"] / teachers["return_mean"] == pytest.approx(share, abs=0.005)
    assert student.parameters <= teacher.parameters / 100


@pytest.mark.slow
def test_the_pong_student_wins():
    path = ROOT / "checkpoints" / "pong.safetensors"
    policy = load_policy(path)
    assert (policy.info["env"], policy.parameters) == ("ALE/Pong-v5", 4000)
    # With sticky actions its games have a mean of 14.9 and a standard deviation of 3.
    test = evaluate(path, episodes=2)
    assert test.protocol.epsilon == 0.01 and test.mean >= 10
