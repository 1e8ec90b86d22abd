"""Twins in growrl's own loop, with both learners."""

import json
import tomllib
from pathlib import Path
from unittest.mock import patch

import pytest
import torch

import growrl
from growrl.errors import InterruptedWorkError, SettingError
from growrl.runs import launch
from growrl.runs.assembly import assemble
from growrl.runs.folder import RunFolder
from growrl.runs.history import read_events
from growrl.runs.recipes import resolve
from growrl.studies.folder import StudyFolder
from growrl.studies.sweep import plan_sweep
from tests.release1.helpers import FIXTURES
from tests.runs.helpers import Listener, outcome, tiny

SCHEDULE = {
    "plan": [{"step": "dendrites", "min_gain": 1000}, {"step": "widen", "growth_patience": 0}],
    "verdict": "twin",
    "target_parameters": None,
}
each_backend = pytest.mark.parametrize("backend", ["fused", "torch"])


@each_backend
@pytest.mark.slow
def test_a_run_logs_both_and_resumes_bit_for_bit(tmp_path, backend):
    settings = tiny(backend=backend, frames=1100, schedule=SCHEDULE)
    summary = launch.start(settings, tmp_path / "straight")
    events = read_events(RunFolder(tmp_path / "straight"))
    assert [e["frame"] for e in events if e["kind"] == "twin"][:4] == [400, 500, 600, 700]
    (verdict,) = [e for e in events if e["kind"] == "rollback" and e["step"] == "dendrites"]
    assert verdict["details"]["difference"] < verdict["details"]["margin"]
    assert summary["frames"] == 1100

    with pytest.raises(InterruptedWorkError):
        launch.start(settings, tmp_path / "run", Listener(stop_at=400))
    with pytest.raises(InterruptedWorkError):
        launch.resume(tmp_path / "run", {}, Listener(stop_at=600))
    launch.resume(tmp_path / "run")
    assert outcome(tmp_path / "run") == outcome(tmp_path / "straight")


@each_backend
@pytest.mark.parametrize("more", [{}, {"prioritized": True}])
def test_both_learn_from_the_same_batches_and_take_turns_to_act(backend, more):
    class Nothing(growrl.Step):
        def apply(self, net, context):
            pass

    schedule = SCHEDULE | {"plan": [Nothing()], "lr_restart": None}
    parts = assemble(
        tiny(backend="auto" if backend == "fused" else backend, schedule=schedule, **more)
    )
    agent, tracker = parts.agent, parts.tracker
    agent.advance(200)
    with agent.paused():
        tracker.add_validation_score(1, force=True)
        start = tracker.twin.net.head.weight.clone()
    own, twin = agent._learners
    acted = set()
    with (
        patch.object(own, "act", lambda *_: acted.add(("own", agent.episodes % 2)) or 0),
        patch.object(twin, "act", lambda *_: acted.add(("twin", agent.episodes % 2)) or 0),
    ):
        agent.advance(600)
    assert acted == {("own", 0), ("twin", 1)}
    with agent.paused():
        ours, theirs = tracker.learners
        assert not torch.equal(theirs.net.head.weight, start)
        for one, other in ((ours.net, theirs.net), (ours.followers[0], theirs.followers[0])):
            assert all(map(torch.equal, one.parameters(), other.parameters()))


@pytest.mark.parametrize("given", [{"recipe": "ppo"}, {"score": "training"}])
def test_a_twin_is_refused_where_none_can_be_trained_or_scored(given):
    with pytest.raises(SettingError, match="a twin needs DQN"):
        resolve({"env": "CartPole-v1", "schedule": SCHEDULE, **given})


@pytest.mark.parametrize(
    "given, verdict, restart",
    [
        ({}, "lenient", None),
        ({"schedule": {"verdict": "twin"}}, "twin", None),
        ({"recipe": "fast"}, "twin", None),
        ({"network": "mlp:32"}, "twin", None),
        ({"schedule": {"verdict": "history"}}, "history", 1),
        ({"schedule": {"plan": ["dendrites"]}}, "history", 1),  # as in a run folder of release 1
        ({"recipe": "ppo"}, "history", 1),
    ],
)
def test_dendrites_have_a_twin_wherever_they_can_unless_told_otherwise(given, verdict, restart):
    schedule = resolve({"env": "breakout", "strategy": "dendrites", **given}).schedule
    assert (schedule.verdict, schedule.lr_restart) == (verdict, restart)


def test_the_default_dendrites_are_those_that_won_their_search():
    path = Path(__file__).parents[2] / "experiments/dendrites/results/tuning-early"
    trials = json.loads((path / "study.json").read_text())["tuning"]["trials"]
    best = max(trials, key=lambda trial: trial["score"])["settings"]
    searched = tomllib.loads((path / "study.toml").read_text())["settings"]
    drawn = {"schedule": {key.removeprefix("schedule."): value for key, value in best.items()}}
    default = {"strategy": "dendrites", **{k: v for k, v in searched.items() if k != "schedule"}}
    game = {"env": "seaquest"}
    assert resolve(game, default).schedule == resolve(game, searched, drawn).schedule


def test_a_stored_study_keeps_the_verdict_that_it_was_made_with(tmp_path):
    stored = StudyFolder(FIXTURES / "grow-study-v1")
    study = tmp_path / "grow.toml"
    study.write_text(
        'games = "breakout"\nseeds = 1\n[settings]\nrecipe = "fast"\nvalidate_every = "25k"\n'
        '[arms.grow]\nstrategy = "grow"\nnetwork = "conv:3x24"\nschedule.max_parameters = 6600\n'
    )
    ((_, old),) = plan_sweep(study, stored).listing()
    ((_, new),) = plan_sweep(study, StudyFolder(tmp_path / "new")).listing()
    assert stored.done(old) and new.settings.schedule.verdict == "lenient"
