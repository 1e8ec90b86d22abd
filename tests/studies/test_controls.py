"""The dense network, the same pipeline without dendrites, and a plain network from scratch."""

import pytest

from growrl.studies.sweep import plan_sweep
from tests.studies.helpers import FIXED, SETTINGS, SWEEP, manifest, results, study

GAME = "CartPole-v1"
HEAD = f'games = "{GAME}"\nseeds = 1\n{SETTINGS}'


def planned(tmp_path, text):
    """By arm, the settings of its first run."""
    (tmp_path / "study.toml").write_text(text)
    listing = plan_sweep(tmp_path / "study.toml").listing()
    return {entry.arm: job and job.settings for entry, job in reversed(listing)}


def steps(settings):
    return [step["step"] for step in settings["schedule"]["plan"]]


@pytest.mark.slow
def test_the_arm_names_its_controls(swept):
    assert manifest(swept[0]).baseline == "dense"
    assert manifest(swept[0]).arms[0].controls == {
        "dense": "dense",
        "no-dendrites": "grown, no dendrites",
        "scratch": "grown, scratch",
    }


@pytest.mark.slow
def test_dense_is_never_restructured(swept):
    dense = results(swept[0])["dense", GAME, 0]
    assert (dense["summary"]["parameters"], dense["marks"]) == (114, [])


@pytest.mark.slow
def test_no_dendrites_differs_in_its_plan_alone(swept):
    found = results(swept[0])
    arm, control = found["grown", GAME, 0], found["grown, no dendrites", GAME, 0]
    assert (steps(arm["settings"]), steps(control["settings"])) == (
        ["dendrites", "prune"],
        ["prune"],
    )
    assert (arm["growth"], control["growth"]) == (["dendrites"], [])
    assert "dendrites" in [name for _, name in arm["marks"]]
    assert [name for _, name in control["marks"]] == ["prune"]
    assert arm["summary"]["parameters"] <= 57
    assert control["summary"]["parameters"] == 51  # seven units; eight would be 58
    del arm["settings"]["schedule"]["plan"], control["settings"]["schedule"]["plan"]
    assert arm["settings"] == control["settings"]


@pytest.mark.slow
def test_scratch_is_the_best_of_its_grid_on_other_seeds(swept):
    folder, ended = swept
    grid = manifest(folder).grid
    # mlp:4x4 has 50 parameters, and mlp:4x5 has 57.
    assert {(point.network, point.learning_rate) for point in grid} == {
        (network, rate) for network in ("mlp:7", "mlp:4x5") for rate in (1e-5, 0.01)
    }
    (chosen,) = (point for point in grid if point.chosen)
    assert chosen.validation_return == max(point.validation_return for point in grid)
    assert len({point.validation_return for point in grid}) > 1
    assert [task.settings["seed"] for task in ended.tasks].count(1_000_000) == 4
    for seed in (0, 1):
        run = results(folder)["grown, scratch", GAME, seed]
        settings = run["settings"]
        assert settings["network"] == chosen.network
        assert settings["learning_rate"] == chosen.learning_rate
        assert (steps(settings), run["summary"]["branched_at"]) == ([], None)


@pytest.mark.slow
def test_a_stepwise_grid_tries_other_rates_on_its_best_shape_only(swept, copy):
    text = SWEEP + "stepwise = true"
    assert "the grid's best shape at rate 0.01" in study("sweep", copy, text, "--dry-run").text
    ended = study("sweep", copy, text)
    assert ended.status == 0, ended.text
    full = {(p.network, p.learning_rate): p.validation_return for p in manifest(swept[0]).grid}
    shape = max(("mlp:7", "mlp:4x5"), key=lambda network: full[network, 1e-5])
    tried = [("mlp:7", 1e-5), ("mlp:4x5", 1e-5), (shape, 0.01)]
    assert {(p.network, p.learning_rate): p.chosen for p in manifest(copy).grid} == {
        point: point == max(tried, key=full.get) for point in tried
    }


@pytest.mark.slow
def test_controls_take_the_size_that_a_growing_arm_ends_at(out):
    text = f"""{HEAD}[arms.grown]
    schedule.plan = [{{ step = "distill", network = "mlp:4", distill_steps = 5 }}, "dendrites"]
    schedule.distill_states = 256
    controls = "no-dendrites, scratch"
    {FIXED}
    [scratch]
    shapes = "mlp:8"
    learning_rates = 0.01
    """
    assert study("sweep", out, text).status == 0
    size, *controls = (run["summary"]["parameters"] for run in results(out).values())
    assert controls == [2 + (size - 2) // 7 * 7] * 2


def test_dense_gets_the_frames_of_a_longer_arm(tmp_path):
    found = planned(tmp_path, f'{HEAD}[arms.long]\nframes = 2000\ngamma = 0.5\ncontrols = "dense"')
    control = found["dense, 2,000 frames"]
    assert control.frames == 2000
    assert control.gamma != 0.5


def test_an_arm_that_is_the_dense_run_serves_as_the_control(tmp_path):
    text = f'{HEAD}[arms.plain]\n[arms.other]\ngamma = 0.5\ncontrols = "dense"'
    assert set(planned(tmp_path, text)) == {"plain", "other"}


def test_the_dense_run_has_none_of_the_studys_masks(tmp_path):
    shared = 'schedule = { periodic = "rewire", sparse_start = true }'
    found = planned(tmp_path, f'{HEAD}{shared}\n[arms.a]\nsize = "50%"\ncontrols = "dense"')
    assert found["a"].schedule.periodic and found["a"].schedule.sparse_start
    assert not found["dense"].schedule.periodic and not found["dense"].schedule.sparse_start


def test_a_control_does_not_take_over_a_name(tmp_path):
    text = f'{HEAD}[arms.dense]\ngamma = 0.5\ncontrols = "dense"'
    assert set(planned(tmp_path, text)) == {"dense", "dense (control)"}


@pytest.mark.parametrize(
    ("extra", "target"), [("", 57), ("noisy = true", 57), ("dueling = true", (114 + 17) // 2)]
)
def test_size_is_a_share_of_the_dense_policy(tmp_path, extra, target):
    found = planned(tmp_path, f'{HEAD}{extra}\n[arms.half]\nsize = "50%"')
    assert found["half"].schedule.target_parameters == target


@pytest.mark.slow
def test_no_dendrites_keeps_the_schedule_that_the_arms_strategy_chose(tmp_path):
    text = 'games = "breakout"\n[arms.a]\nstrategy = "grow-prune"\ncontrols = "no-dendrites"'
    text += "\n[settings]\ndefaults = 2"  # Today's plan has no dendrites.
    arm, control = (planned(tmp_path, text)[name].schedule for name in ("a", "a, no dendrites"))
    assert arm.trigger == "fixed" and len(control.plan) == len(arm.plan) - 1
    assert control.replace(plan=arm.plan) == arm


@pytest.mark.slow
def test_the_dense_run_has_none_of_the_studys_targets(tmp_path):
    text = 'games = "breakout"\n[settings.schedule]\ntarget_macs = "10%"\n'
    found = planned(tmp_path, text + '[arms.a]\nstrategy = "prune"\ncontrols = "dense"')
    assert found["a"].schedule.targets == {"macs": 16_870} and not found["dense"].schedule.targets
