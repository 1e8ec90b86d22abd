"""Restarting dormant units as a run goes, outside its plan."""

import csv

import pytest

from growrl.errors import GrowrlError, InterruptedWorkError
from growrl.runs import launch
from growrl.runs.folder import RunFolder
from growrl.runs.recipes import resolve
from growrl.runs.unused import wasted
from tests.runs.helpers import Listener, board, kinds, outcome, tiny

STATIC = {"env": "breakout", "frames": 800, "learning_starts": 100, "validate_every": 100}
STATIC |= {"episode_limit": 30, "validation_episodes": 2, "test_episodes": 2}


@pytest.mark.parametrize(
    ("changes", "last_dead"),
    [
        ({"recycle_every": 300}, 300),
        ({"recycle_every": 300, "recycle_until": 0.25}, 800),
        ({"recycle_every": 0}, 800),
    ],
)
def test_dead_units_come_back_when_it_is_due(tmp_path, changes, last_dead):
    launch.start(resolve(STATIC, {"network": "tests.runs.networks:dead"}, changes), tmp_path)
    rows = csv.DictReader(RunFolder(tmp_path).validations.read_text().splitlines())
    dead = [int(row["frame"]) for row in rows if row["dormant"].endswith("=1.000")]
    assert dead == list(range(200, last_dead + 1, 100))
    assert set(kinds(tmp_path)) <= {"start", "playoff"}


@pytest.mark.slow
def test_it_leaves_the_learning_rate_alone(tmp_path):
    rates = []
    for every in (0, 300):
        changes = {"frames": 1000, "network": "conv:2x4", "validate_every": 500}
        changes |= {"recycle_every": every, "schedule": {"lr_restart": 0.1}}
        launch.start(resolve(STATIC, changes), tmp_path / str(every))
        rates += [v for _, tag, v in board(tmp_path / str(every)) if tag == "charts/learning_rate"]
    assert rates == pytest.approx([5e-5, 5e-5])


def test_a_network_with_no_hidden_units_trains_on(tmp_path):
    changes = {"network": "tests.runs.networks:linear", "recycle_every": 300}
    assert launch.start(resolve(STATIC, changes), tmp_path)["frames"] == 800


@pytest.mark.slow
def test_it_goes_with_a_plan_and_resumes_bit_for_bit(tmp_path):
    settings = tiny(recycle_every=100)
    assert launch.start(settings, tmp_path / "straight")["plan_complete"]
    with pytest.raises(InterruptedWorkError):
        launch.start(settings, tmp_path / "stopped", Listener(800))
    launch.resume(tmp_path / "stopped")
    assert outcome(tmp_path / "stopped") == outcome(tmp_path / "straight")


def test_it_needs_more_than_one_state_to_look_at():
    with pytest.raises(GrowrlError, match="recycle_every: without replay"):
        resolve({"env": "breakout", "replay": False, "recycle_every": "100k"})


@pytest.mark.parametrize("every", [0, 300])
def test_the_threshold_counts_as_used_only_if_units_are_recycled(every):
    schedule = {"plan": ["prune"], "dormant_threshold": 0.1}
    unused = wasted(STATIC | {"recycle_every": every, "schedule": schedule})
    assert list(unused) == ([] if every else ["schedule.dormant_threshold"])
