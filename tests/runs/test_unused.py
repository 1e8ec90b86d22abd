"""Each setting of a run has an effect, or is refused."""

import pytest
import torch

import growrl
from growrl.errors import GrowrlError, SettingError
from growrl.runs.assembly import assemble
from growrl.runs.common_settings import CommonSettings
from growrl.runs.folder import RunFolder
from growrl.runs.recipes import RECIPES, resolve
from growrl.runs.settings import DqnSettings, PpoSettings, Settings
from growrl.runs.strategies import PLANS
from growrl.runs.toml_files import read_settings
from growrl.runs.unused import same_run, wasted
from growrl.tracking.checks import fits
from tests.runs.helpers import QUICK, recorded_settings

OTHER = {"action_values": "json:loads", "loss": "mse", "ramp": "exponential"}


def another_value(key):
    default = Settings.model_fields[key].default
    if isinstance(default, bool):
        return not default
    return OTHER.get(key) or (default + 5 if isinstance(default, int) else 0.123)


@pytest.mark.parametrize(("recipe", "other"), [("fast", PpoSettings), ("ppo", DqnSettings)])
def test_every_setting_of_another_algorithm_is_refused(tmp_path, recipe, other):
    keys = other.model_fields.keys() - CommonSettings.model_fields.keys()
    assert len(keys) >= 7
    for key in keys:
        with pytest.raises(SettingError, match=f"^{key}: .*and this agent is"):
            growrl.train(env="breakout", recipe=recipe, out=tmp_path, **{key: another_value(key)})
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("key", "without", "with_"),
    [
        ("rmsprop_alpha", {}, {"optimizer": "rmsprop"}),
        ("decay_start", {"decay_to": 1}, {}),
        ("scheduler_patience", {}, {"scheduler": "plateau"}),
        ("scheduler_floor", {}, {"scheduler": "plateau"}),
        ("recycle_until", {}, {"recycle_every": 1000}),
        ("priority_exponent", {}, {"prioritized": True}),
        ("importance_frames", {}, {"prioritized": True}),
        ("target_tau", {"target_network": False}, {}),
        ("update_every", {"passes": 1, "recipe": "mlp"}, {}),
        ("epsilon_frames", {"recipe": "mlp"}, {}),
        ("epsilon_start", {"epsilon_frames": 0}, {}),
        ("score_every", {}, {"score": "training"}),
        ("validation_frames", {"score": "training"}, {}),
        ("stop_when_complete", {}, {"strategy": "prune"}),
        ("max_grad_norm", {"clip_gradients": False}, {}),
    ],
)
def test_a_setting_that_another_makes_moot_is_refused(key, without, with_):
    given = {"env": "breakout", key: another_value(key)}
    with pytest.raises(SettingError, match=f"^{key}: it would have no effect"):
        growrl.train(**given, **without)
    assert same_run(resolve(given, without)) == same_run(resolve({"env": "breakout"}, without))
    assert wasted(given | with_) == {}
    assert same_run(resolve(given, with_)) != same_run(resolve({"env": "breakout"}, with_))


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("strategy", PLANS)
def test_a_config_is_not_refused_even_with_another_budget(tmp_path, recipe, strategy):
    limit = {"max_parameters": 6600} if strategy == "start-small" else {}
    if strategy != "static" and not PLANS[strategy]:
        limit = {"target_parameters": 6600}  # A share would need a network that fits the game.
    env = "ALE/Pong-v5" if "atari" in recipe else "asterix"
    given = {"env": env, "recipe": recipe, "strategy": strategy, "schedule": limit}
    # The control of a study inherits settings that it has no use for.
    settings = resolve(given, {"priority_exponent": 0.1, "scheduler_factor": 0.1})
    RunFolder(tmp_path).write_settings(settings, None)
    config = read_settings(RunFolder(tmp_path).config)
    assert wasted(config) == wasted(config | {"frames": 9_000_000}) == {}
    assert same_run(resolve(config)) == same_run(settings)
    assert list(wasted(config | {"recycle_until": 0.1})) == ["recycle_until"]


def test_a_flag_may_turn_a_part_of_a_file_off_but_the_file_must_make_sense(tmp_path):
    (file := tmp_path / "own.toml").write_text("prioritized = true\npriority_exponent = 0.3\n")
    run = growrl.train(file, **QUICK, prioritized=False, out=tmp_path / "run")
    assert not recorded_settings(run.folder).prioritized
    with pytest.raises(SettingError, match=r"^gae_lambda: it would have no effect"):
        growrl.train(branch_from=run, gae_lambda=0.5, out=tmp_path / "branch")
    with pytest.raises(SettingError, match=r"^gae_lambda: a resumed run keeps"):
        growrl.train(resume=run, gae_lambda=0.5)
    file.write_text("priority_exponent = 0.3\n")
    with pytest.raises(GrowrlError, match=r"own.toml: priority_exponent: .*prioritized is off"):
        growrl.train(file, **QUICK)


def test_names_and_housekeeping_do_not_make_another_run():
    one = {"env": "breakout", "strategy": "prune", "checkpoint_every": 7}
    other = {"env": "MinAtar/Breakout-v0", "schedule": {"plan": PLANS["prune"]}}
    assert same_run(resolve(one)) == same_run(resolve(other))


def test_recycling_that_would_never_come_is_refused():
    with pytest.raises(SettingError, match=r"^recycle_every: it would have no effect"):
        growrl.train(env="breakout", frames="100k", recycle_every="80k")


@pytest.mark.parametrize(
    "agent",
    [
        {"backend": "torch"},
        pytest.param({"backend": "fused"}, marks=pytest.mark.slow),
        {"recipe": "ppo", "learning_starts": 0, "environments": 1, "rollout_steps": 12},
    ],
    ids=["torch", "fused", "ppo"],
)
def test_clipping_and_weight_decay_reach_every_learner(agent):
    """Once the gradient is clipped to nothing, the weights do nothing but decay."""
    given = {"max_grad_norm": 1e-20, "weight_decay": 10, "learning_rate": 1e-3}
    parts = assemble(resolve(QUICK, given, agent))
    before = {name: weight.clone() for name, weight in parts.net.head.state_dict().items()}
    parts.agent.advance(60)
    with parts.agent.paused():
        after = parts.net.head.state_dict()
    assert parts.agent.updates >= 4
    for name, weight in before.items():
        torch.testing.assert_close(after[name], weight * 0.99**parts.agent.updates)


def test_dqn_clips_just_when_a_norm_is_given_under_todays_defaults():
    config = resolve({"env": "breakout"}).model_dump()
    assert not resolve(config).clip_gradients
    assert resolve(config, {"max_grad_norm": 0.5}).clip_gradients
    assert not resolve({"env": "breakout", "max_grad_norm": 10, "defaults": 2}).clip_gradients
    with pytest.raises(SettingError, match=r"defaults: .*Upgrade growrl"):
        resolve(config, {"defaults": 99})


@pytest.mark.parametrize(
    ("strategy", "schedule", "name"),
    [
        ("static", {"prune_ratio": 0.3}, "prune_ratio"),
        ("static", {"trigger": "fixed"}, "trigger"),
        ("grow", {"sparsity": 0.3}, "sparsity"),
        ("prune", {"every": 3}, "every"),
        ("static", {"plan": [{"step": "prune", "units": 3}]}, "plan.0.units"),
    ],
)
def test_a_schedule_setting_that_no_step_reads_is_refused(strategy, schedule, name):
    with pytest.raises(SettingError, match=f"^schedule.{name}: it would have no effect"):
        growrl.train(env="breakout", strategy=strategy, schedule=schedule)


LATE = {"plan": ["sparsify"], "trigger": "fixed", "first": 14, "target_parameters": 200}
SHORT = {"env": "CartPole-v1", "frames": 2400, "learning_starts": 100, "validate_every": 100}


def test_fixed_timing_that_does_not_fit_is_refused_unless_it_is_stored(tmp_path):
    with pytest.raises(SettingError, match="does not fit as written"):
        growrl.train(**SHORT, schedule=LATE)
    stored = resolve(SHORT, {"schedule": LATE, "defaults": 2})
    assert stored.schedule.squeeze
    RunFolder(tmp_path).write_settings(stored, None)
    with pytest.raises(SettingError, match="does not fit as written"):
        growrl.train(RunFolder(tmp_path).config, schedule={"first": 15})


@pytest.mark.parametrize("frames", [20_000, 100_000, 3_000_000])
@pytest.mark.parametrize(
    ("strategy", "schedule"),
    [
        ("grow-prune", {}),
        ("grow-prune", {"every": 3}),
        ("start-small", {"max_parameters": 6600}),
        ("grow", {"trigger": "fixed"}),
        ("static", {"trigger": "fixed", "plan": ["dendrites", "widen", "dendrites", "widen"]}),
    ],
)
def test_derived_timing_fits_around_what_is_given(strategy, schedule, frames):
    given = {"env": "breakout", "strategy": strategy, "frames": frames, "schedule": schedule}
    resolved = resolve(given).schedule
    assert fits(resolved) and resolved.squeeze == (not schedule.keys() & {"every", "trigger"})
    assert resolved.every == schedule.get("every", resolved.every)
