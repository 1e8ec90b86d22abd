"""The schedules of `grow`, of `grow-prune` with its small student, and of `start-small`."""

import math
from contextlib import closing

import pytest
from torch import nn

import growrl
from growrl.agents.names import GAMES
from growrl.agents.shapes import Sizer
from growrl.errors import InterruptedWorkError, SettingError
from growrl.runs import launch
from growrl.runs.assembly import assemble
from growrl.runs.continuation import branched_settings
from growrl.runs.folder import RunFolder
from growrl.runs.history import read_events
from growrl.runs.recipes import resolve
from growrl.runs.unused import wasted
from tests.runs.helpers import Listener, outcome, tiny

GIVEN = {"env": "seaquest", "strategy": "grow-prune"}
STUDENT = ["distill", "thin", "distill", "distill", "distill"]


def steps(settings):
    return [step.step for step in settings.schedule.plan]


def parameters(settings):
    sizer = Sizer(**settings.model_dump(include={"env", "dueling", "preprocessing"}))
    return sizer.parameters(settings.network)


@pytest.mark.parametrize("strategy", ["grow", "grow-prune"])
@pytest.mark.parametrize(
    "given",
    [
        *({"env": game} for game in GAMES),
        {"env": "seaquest", "recipe": "reference"},
        {"env": "Acrobot-v1", "recipe": "ppo"},
        {"env": "MountainCar-v0"},
        {"env": "ALE/Pong-v5"},
        {"env": "ALE/Pong-v5", "recipe": "atari"},
    ],
    ids=str,
)
def test_growth_starts_small_unless_a_network_or_a_plan_is_given(given, strategy):
    settings, usual = resolve(given, {"strategy": strategy}), resolve(given)
    assert parameters(settings) <= min(6_600, parameters(usual) / 4)
    assert steps(settings)[0] == "grow"
    for own in ({"network": usual.network}, {"schedule": {"plan": ["widen"]}}):
        assert resolve(given, {"strategy": strategy}, own).network == usual.network


def test_growth_is_trusted_up_to_half_of_the_recipes_size_and_must_then_show_a_gain():
    def verdicts(**given):
        schedule = resolve({"env": "breakout", "strategy": "grow", **given}).schedule
        growth = [schedule.settings(step) for step in schedule.plan if step.growth]
        return [(step.verdict, step.repeats) for step in growth]

    assert verdicts() == [("lenient", 4), ("twin", 3)]
    assert verdicts(network="conv:8x64") == [("lenient", 1), ("twin", 3)]
    assert verdicts(network="conv:16x128") == [("twin", 3)]
    assert verdicts(env="CartPole-v1", recipe="fast", network="mlp:8") == [("twin", 3)]
    assert verdicts(schedule={"verdict": "twin"}) == [("twin", 4), ("twin", 3)]


def test_only_growth_that_shows_a_gain_may_double_the_convolution():
    def growth(**schedule):
        own = resolve({"env": "breakout", "strategy": "grow", "schedule": schedule}).schedule
        steps = [own.settings(step) for step in own.plan if step.growth]
        return [(step.layers, step.every) for step in steps]

    assert growth() == [(("bottleneck", "hidden"), 2), (None, 5)]
    assert growth(layers="conv", every=7) == [(("conv",), 7), (("conv",), 7)]


def test_grow_tries_to_halve_its_network_only_where_noise_cannot_hide_the_loss():
    assert steps(resolve({"env": "breakout", "strategy": "grow"}))[-2:] == ["trim", "prune"]
    assert steps(resolve({"env": "breakout", "strategy": "grow", "recipe": "ppo"}))[-1] == "trim"
    strict = {"env": "breakout", "strategy": "grow", "schedule": {"verdict": "twin"}}
    assert steps(resolve(strict))[-1] == "trim"


@pytest.mark.parametrize("given", [{"dueling": True}, {"noisy": True}, {"recipe": "ppo"}], ids=str)
def test_grow_starts_with_any_head(given):
    settings = resolve({"env": "breakout", "strategy": "grow", **given})
    with closing(assemble(settings)):
        assert settings.network.startswith("conv:16-2x32")


@pytest.mark.slow
def test_grow_says_why_it_grows_stays_within_its_limit_and_resumes_bit_for_bit(tmp_path):
    brief = {"frames": 6000, "learning_starts": 500, "episode_limit": 30, "test_episodes": 3}
    limit = {"max_parameters": 20_000, "verdict": "always"}
    settings = resolve({"env": "breakout", "strategy": "grow", "schedule": limit}, brief)
    summary = launch.start(settings, tmp_path / "straight")
    events = read_events(RunFolder(tmp_path / "straight"))
    grown = [e for e in events if (e["kind"], e.get("step")) == ("restructure", "grow")]
    for word in ("doubling hidden", "a dendrite on bottleneck", "a layer after hidden"):
        assert word in grown[0]["reason"]
    assert 3 * summary["start_parameters"] < max(e["parameters"] for e in events) <= 20_000
    assert summary["backend"] == "fused" and summary["plan_complete"]
    with pytest.raises(InterruptedWorkError):
        launch.start(settings, tmp_path / "stopped", Listener(1000))
    launch.resume(tmp_path / "stopped")
    assert outcome(tmp_path / "stopped") == outcome(tmp_path / "straight")


def test_earlier_defaults_keep_their_recipe_network_and_plans():
    for strategy, plan in (
        ("grow", ["dendrites"]),
        ("grow-prune", ["distill", "dendrites", *STUDENT[1:]]),
    ):
        settings = resolve({"env": "seaquest", "strategy": strategy, "defaults": 2})
        assert (settings.recipe, settings.network, steps(settings)) == ("fast", "conv:16x128", plan)


def test_the_student_takes_over_at_one_frame_with_or_without_a_branch():
    given = {"recipe": "fast", "validate_every": "25k", "reinforce_frames": 0}
    grown = resolve(GIVEN, given)
    assert steps(grown) == ["grow", *STUDENT] and grown.schedule.target_parameters == 6_600
    assert 25_000 * grown.schedule.plan[1].first == 2_825_000
    dense = resolve({"env": "seaquest"}, given)
    branch = branched_settings(dense, 2_800_000, GIVEN | given, print)
    assert steps(branch) == STUDENT and 25_000 * branch.schedule.first == 25_000


@pytest.mark.parametrize(
    "changes",
    [
        {"recipe": "reference"},
        {"network": "mlp:20"},
        {"dueling": True},
        {"env": "CartPole-v1"},
        {"schedule": {"target_parameters": 60_000}},
    ],
)
def test_elsewhere_the_plain_plan_applies(changes):
    settings = resolve(GIVEN, changes)
    assert steps(settings) == ["grow", "prune", "distill"]
    assert settings.schedule.trigger == "plateau"


def test_the_students_own_frames_are_the_last_of_the_budget():
    for given, last in ({}, 250_000), ({"reinforce_frames": "1M"}, 1_000_000):
        settings = resolve(GIVEN, given)
        assert (settings.frames, settings.learning_frames) == (5_000_000, 5_000_000 - last)
        assert settings.schedule.budget * settings.validate_every == settings.learning_frames
    for other in {"defaults": 2}, {"env": "CartPole-v1"}, {"schedule": {"plan": ["distill"]}}:
        assert resolve(GIVEN, other).reinforce_frames == 0
    assert (
        branched_settings(resolve(GIVEN), 100, {"strategy": "prune"}, print).reinforce_frames == 0
    )
    with pytest.raises(SettingError, match="reinforce_frames: they are a part of `frames`"):
        resolve(GIVEN, {"reinforce_frames": "5M"})
    assert "distils" in wasted({"env": "breakout", "reinforce_frames": 5})["reinforce_frames"]


def test_the_users_settings_win():
    schedule = resolve(GIVEN, {"schedule": {"temperature": 0.5, "first": 3}}).schedule
    assert (schedule.settings(schedule.plan[1]).temperature, schedule.first) == (0.5, 3)


@pytest.mark.parametrize("strategy", ["grow", "grow-prune"])
@pytest.mark.parametrize(
    ("key", "value"), [("min_gain", 0.2), ("kind", "gating"), ("retry_lr_factor", 0.3)]
)
def test_the_users_settings_for_growth_reach_the_step_that_grows(strategy, key, value):
    schedule = resolve(GIVEN, {"strategy": strategy, "schedule": {key: value}}).schedule
    assert getattr(schedule.settings(schedule.plan[0]), key) == value


@pytest.mark.slow
def test_a_short_run_takes_every_step_and_resumes_bit_for_bit(tmp_path):
    brief = {"frames": 2200, "reinforce_frames": 100, "validate_every": 100}
    brief |= {"episode_limit": 30, "test_episodes": 3}
    settings = resolve(GIVEN, brief, {"schedule": {"target_parameters": 1334}})
    summary = launch.start(settings, tmp_path / "straight")
    events = read_events(RunFolder(tmp_path / "straight"))
    done = [event["step"] for event in events if event["kind"] == "restructure"]
    assert done[0] == "grow" and [step for step in done if step != "grow"] == STUDENT
    assert 1320 < summary["parameters"] <= 1334 and summary["plan_complete"]
    assert summary["backend"] == "fused"
    assert "learned from its return" in events[-1]["reason"]
    assert (events[-1]["frame"], summary["frames"]) == (2100, 2200)
    with pytest.raises(InterruptedWorkError):
        launch.start(settings, tmp_path / "stopped", Listener(1600))
    launch.resume(tmp_path / "stopped")
    assert outcome(tmp_path / "stopped") == outcome(tmp_path / "straight")
    launch.resume(tmp_path / "stopped", {}, listener := Listener())
    assert listener.notices[0].startswith("This run has finished")


@pytest.mark.slow
def test_the_critic_is_the_teacher_even_after_the_plan_has_ended(tmp_path, monkeypatch):
    sizes = []

    def refined(student, settings, parts, notice):
        assert parts.tracker.decisions[-1].validation < len(parts.tracker.history)
        sizes.extend(growrl.size(net).parameters for net in (parts.tracker.teacher(), student))
        return student, 0

    monkeypatch.setattr("growrl.runs.run.refined", refined)
    monkeypatch.setattr("growrl.tracking.best_networks._TEACHERS_LEAD", math.inf)
    schedule = {"plan": [{"step": "distill", "network": "conv:2x4"}], "verdict": "always"}
    schedule |= {"distill_steps": 2, "distill_states": 64, "target_parameters": None}
    summary = launch.start(tiny(reinforce_frames=100, schedule=schedule), tmp_path)
    assert sizes == [summary["start_parameters"], summary["parameters"]] and sizes[0] > sizes[1]


def test_a_branch_of_a_grown_network_is_planned_for_its_present_size():
    parent = resolve({"env": "breakout", "strategy": "grow"})

    def branch(size, **changes):
        return branched_settings(parent, 1_000_000, changes, print, size)

    assert [step.repeats for step in branch(15_500).schedule.plan[:2]] == [2, 3]
    assert steps(branch(61_000)) == ["grow", "trim", "prune"]
    assert branch(61_000).network == parent.network
    assert steps(branch(61_000, strategy="grow-prune")) == STUDENT
    cut = branch(61_000, strategy="prune", schedule={"target_parameters": "10%"})
    assert cut.schedule.target_parameters == pytest.approx(6_100, rel=0.02)


def lazy():
    return nn.Sequential(nn.LazyLinear(8), nn.ReLU(), nn.Linear(8, 2))


def test_growth_can_size_a_network_with_lazy_layers():
    assert parameters(resolve({"env": "CartPole-v1", "strategy": "grow", "network": lazy})) == 58


@pytest.mark.parametrize(("key", "limit"), [("macs", 22_400), ("bytes", 53_800)])
def test_a_share_of_another_measure_replaces_the_default_target(key, limit):
    schedule = resolve(GIVEN, {"schedule": {f"target_{key}": "10%"}}).schedule
    assert schedule.targets == {key: pytest.approx(limit, rel=0.01)}
    assert schedule.plan[2].step == "thin"


SMALL = {"env": "breakout", "strategy": "start-small", "schedule": {"max_parameters": 3000}}


@pytest.mark.slow
def test_start_small_never_holds_more_than_its_limit_and_resumes_bit_for_bit(tmp_path):
    brief = {"frames": 1200, "validate_every": 100, "episode_limit": 30, "test_episodes": 3}
    settings = resolve(SMALL, brief)
    summary = launch.start(settings, tmp_path / "straight")
    events = read_events(RunFolder(tmp_path / "straight"))
    assert sum(event["kind"] == "restructure" for event in events) >= 3
    sizes = {summary["start_parameters"], *(event["parameters"] for event in events)}
    assert max(sizes) == summary["parameters"] == 3000 and summary["backend"] == "fused"
    with pytest.raises(InterruptedWorkError):
        launch.start(settings, tmp_path / "stopped", Listener(900))
    launch.resume(tmp_path / "stopped")
    assert outcome(tmp_path / "stopped") == outcome(tmp_path / "straight")


@pytest.mark.parametrize(
    ("recipe", "network", "rate"),
    [("large-batch", "conv:32-6x48+norm", 2e-3), ("fast", "conv:32-6x48", 5e-4)],
)
def test_start_small_has_the_recipes_norm_and_the_rate_that_was_tuned(recipe, network, rate):
    settings = resolve(SMALL, {"recipe": recipe, "schedule": {"max_parameters": 6600}})
    assert (settings.network, settings.learning_rate) == (network, rate)


def test_start_small_needs_a_limit_that_can_be_met_and_a_run_of_its_own(tmp_path):
    with pytest.raises(SettingError, match="max_parameters: start-small needs"):
        resolve(SMALL, {"schedule": {"max_parameters": None}})
    with pytest.raises(SettingError, match="cannot be masked to fewer than 153"):
        given = {"network": "conv:16x128", "schedule": {"max_parameters": 100}}
        launch.start(resolve(SMALL, given), tmp_path / "run")
    with pytest.raises(SettingError, match="cannot take over a run"):
        branched_settings(resolve({"env": "breakout"}), 1000, SMALL, print)


def test_a_run_that_started_small_can_be_branched():
    assert branched_settings(resolve(SMALL), 1000, {}, print).schedule.max_parameters == 3000


def test_under_max_parameters_the_student_is_small_as_in_release_1():
    assert resolve(GIVEN, {"schedule": {"max_parameters": 20_000}}).schedule.plan[1].network == (
        "conv:26-6x31"
    )


@pytest.mark.slow
def test_a_run_with_a_share_as_its_target_resumes_with_the_same_settings(tmp_path):
    given = {"env": "CartPole-v1", "frames": 200, "schedule": {"target_macs": "30%"}}
    with pytest.raises(InterruptedWorkError):
        launch.start(resolve(given, {"test_episodes": 2}), tmp_path, Listener(100))
    assert launch.resume(tmp_path, given)["macs"] <= 0.3 * 600


def test_the_default_recipe_explores_for_longer_where_random_play_is_seldom_rewarded():
    given = {"env": "freeway"}, {"env": "MinAtar/Freeway-v0"}, {"env": "breakout"}
    given += ({"env": "freeway", "defaults": 2},)
    assert [resolve(own).epsilon_frames for own in given] == [500_000, 500_000, 100_000, 100_000]
