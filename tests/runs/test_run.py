import csv
import json

import pytest

from growrl import evaluate
from growrl.agents.names import GAMES
from growrl.errors import GrowrlError, StoppedError
from growrl.runs import launch
from growrl.runs.folder import RunFolder
from growrl.runs.history import read_columns, read_events
from growrl.runs.recipes import resolve
from tests.runs.helpers import QUICK, Listener, board, kinds, outcome, recorded_settings, tiny

BRIEF = {"frames": 400, "test_episodes": 2, "episode_limit": 40}


@pytest.mark.slow
def test_a_run_fills_its_folder(finished):
    folder = RunFolder(finished())
    summary = folder.read_summary()
    assert recorded_settings(folder.path) == tiny(backend="fused")
    assert folder.curves.read_bytes().startswith(b"\x89PNG")
    assert (summary["frames"], summary["backend"]) == (1600, "fused")
    assert summary["parameters"] <= 1000 < summary["start_parameters"] == 2258
    assert summary["frames_per_second"] > 0 and "torch" in summary["versions"]

    ended, returns, lengths = read_columns(folder.episodes, "frame", "return", "length")
    assert lengths.cumsum().tolist() == ended.tolist()
    assert summary["train_return_mean"] == pytest.approx(returns[ended > 1440].mean())
    rows = list(csv.DictReader(folder.validations.read_text().splitlines()))
    assert [int(row["frame"]) for row in rows] == list(range(200, 1601, 100))
    played = [int(line.get("validation_frames", 0)) for line in [*rows, *read_events(folder)]]
    assert sum(played) == summary["validation_frames"]
    assert {row["phase"] for row in rows} == {"normal", "growth"}
    assert "hidden=" in rows[0]["dormant"]
    assert all(event["reason"] for event in read_events(folder))
    assert {"restructure", "switch", "rollback", "complete"} <= set(kinds(folder.path))
    assert {tag for _, tag, _ in board(folder.path)} >= {
        *("charts/episodic_return", "losses/td_loss", "eval/episodic_return"),
        *("size/parameters", "phase/growth", "dormant/conv"),
    }


@pytest.mark.slow
def test_the_exported_file_gives_the_summarys_return(finished):
    folder = RunFolder(finished())
    summary, result = folder.read_summary(), evaluate(folder.policy)
    assert (result.mean, result.sem) == (summary["test_return_mean"], summary["test_return_sem"])


@pytest.mark.parametrize("backend", ["fused", "torch"])
@pytest.mark.slow
def test_a_seed_repeats_bit_for_bit(finished, tmp_path, backend):
    launch.start(recorded_settings(finished(backend)), tmp_path)
    assert outcome(tmp_path) == outcome(finished(backend))


@pytest.mark.parametrize("backend", ["fused", "torch"])
@pytest.mark.slow
def test_another_seed_gives_another_run(tmp_path, backend):
    for seed in "01":
        launch.start(resolve(QUICK, {"backend": backend, "seed": seed}), tmp_path / seed)
    first, other = outcome(tmp_path / "0"), outcome(tmp_path / "1")
    assert all(other[name] != first[name] for name in ("episodes.csv", "policy.safetensors"))


@pytest.mark.slow
def test_it_learns_breakout(tmp_path):
    given = {"env": "breakout", "network": "conv:8x32", "frames": "60k", "update_every": 2}
    summary = launch.start(
        resolve(given, {"epsilon_frames": "15k", "learning_rate": 1e-3}), tmp_path
    )
    assert summary["test_return_mean"] > 3  # random play scores 0.5


@pytest.mark.parametrize(
    "changes",
    [
        *({"env": game} for game in GAMES if game != "breakout"),
        {"env": "MinAtar/Breakout-v1", "network": "conv:4-2x8", "double_q": True},
        {"env": "CartPole-v1", "network": "mlp:40x40", "target_tau": 0.1, "target_every": 1},
        {"replay": False, "replay_capacity": 1, "update_every": 1, "target_network": False},
    ],
    ids=str,
)
@pytest.mark.slow
def test_games_and_options_get_through_growth_and_pruning(tmp_path, changes):
    summary = launch.start(tiny(**BRIEF, validate_every=25, **changes), tmp_path)
    assert summary["parameters"] <= 1000 < summary["start_parameters"]
    assert "switch" in kinds(tmp_path)


@pytest.mark.parametrize("recipe", ["reference", "fast"])
@pytest.mark.parametrize(
    ("strategy", "steps"),
    [
        ("dendrites", {"dendrites"}),
        ("grow", {"grow", "trim", "prune"}),
        ("prune", {"prune"}),
        ("grow-prune", {"grow", "prune", "distill"}),
    ],
)
@pytest.mark.slow
def test_a_short_run_still_restructures(tmp_path, recipe, strategy, steps):
    given = {"env": "breakout", "network": "conv:4x8", "recipe": recipe, "strategy": strategy}
    launch.start(resolve(given, BRIEF), tmp_path)
    events = read_events(RunFolder(tmp_path))
    assert {event["step"] for event in events if event["kind"] == "restructure"} == steps


@pytest.mark.slow
def test_the_tracker_can_be_given_the_smoothed_training_return(tmp_path):
    summary = launch.start(tiny(score="training", score_every=10), tmp_path)
    folder = RunFolder(tmp_path)
    smoothed, expected = None, []
    for number, (frame, score) in enumerate(
        zip(*read_columns(folder.episodes, "frame", "return"), strict=True), 1
    ):
        smoothed = score if smoothed is None else 0.99 * smoothed + 0.01 * score
        if number % 10 == 0 and frame > 100:
            expected += [frame, smoothed]
    logged = zip(*read_columns(folder.validations, "frame", "return_mean"), strict=True)
    assert [cell for row in logged for cell in row] == pytest.approx(expected)
    assert summary["validation_frames"] == 0 and "restructure" in kinds(tmp_path)


@pytest.mark.slow
def test_a_run_can_stop_with_its_plan(tmp_path):
    summary = launch.start(tiny(stop_when_complete=True), tmp_path)
    last = read_events(RunFolder(tmp_path))[-1]
    assert last["kind"] == "complete" and last["frame"] == summary["frames"] < 1600


@pytest.mark.parametrize("factory", ["with_dropout", "Branching"])
@pytest.mark.slow
def test_a_users_network_trains_on_the_torch_learner(tmp_path, factory):
    settings = tiny(**BRIEF, validate_every=25, network=f"tests.runs.networks:{factory}")
    summary = launch.start(settings, tmp_path)
    assert summary["backend"] == "torch" and summary["parameters"] <= 1000
    with pytest.raises(GrowrlError, match=r"fused learner cannot run this.*--backend auto"):
        launch.start(settings.replace(backend="fused"), tmp_path / "fused")


def test_a_run_is_replaced_only_when_asked(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    launch.start(resolve(QUICK), tmp_path)
    before = outcome(tmp_path)
    with pytest.raises(GrowrlError, match="already holds a run"):
        launch.start(resolve(QUICK, {"seed": 1}), tmp_path)
    assert outcome(tmp_path) == before
    launch.start(resolve(QUICK, {"seed": 1}), tmp_path, overwrite=True)
    assert json.loads((tmp_path / "summary.json").read_text())["seed"] == 1
    assert kinds(tmp_path).count("start") == 1 and (tmp_path / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize("name", ["policy.safetensors", "summary.json"])
def test_a_file_that_appears_during_the_run_is_left_alone(tmp_path, name):
    class Neighbour(Listener):
        def progressed(self, *_):
            (tmp_path / name).write_text("mine")

    with pytest.raises(StoppedError, match=f"{name} appeared during the run.*--resume"):
        launch.start(resolve(QUICK), tmp_path, Neighbour())
    assert (tmp_path / name).read_text() == "mine"
    (tmp_path / name).unlink()
    assert launch.resume(tmp_path)["frames"] == QUICK["frames"]
