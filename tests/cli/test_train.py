import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from growrl.cli import COMMANDS, main
from growrl.errors import InterruptedWorkError
from growrl.runs import launch
from growrl.runs.folder import RunFolder
from growrl.runs.recipes import resolve
from growrl.runs.settings import Settings
from growrl.tracking.schedule import Schedule
from tests.runs.helpers import recorded_settings

SMALL = "--network conv:2x4 --frames 0.3k --test_episodes 4 --validate-every 50 --backend torch"


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    # Drawing curves.png takes longer than these runs do.
    monkeypatch.setattr("growrl.runs.results.plot_curves", lambda *_: None)
    monkeypatch.chdir(tmp_path)


@pytest.mark.slow
def test_help_imports_no_torch_and_lists_every_setting():
    program = (
        "import contextlib, sys, growrl.cli\n"
        f"for words in [[], ['train', '--help-all'], *([name] for name in {list(COMMANDS)})]:\n"
        "    with contextlib.suppress(SystemExit): growrl.cli.main([*words, '--help'])\n"
        "assert not {'torch', 'numba'} & set(sys.modules)"
    )
    text = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert text.returncode == 0, text.stderr
    flags = [*Settings.model_fields, *(f"schedule.{key}" for key in Schedule.model_fields)]
    assert [flag for flag in flags if f"--{flag.replace('_', '-')}" not in text.stdout] == []


def test_the_short_help_fits_70_lines_and_its_examples_are_valid(monkeypatch, capsys):
    monkeypatch.setenv("COLUMNS", "80")
    with pytest.raises(SystemExit):
        main(["train", "--help"])
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) <= 70 and not any("--gamma" in line for line in lines)

    def checked(config, out, overwrite, resume, branch_from, verbose, **settings):
        resolve(settings)
        raise InterruptedWorkError

    monkeypatch.setattr("growrl.cli.train.train", checked)
    examples = [line.split()[1:] for line in lines if line.startswith("  growrl train")]
    assert [main(words) for words in examples] == [130] * 3


def test_train_then_evaluate(tmp_path, capsys):
    assert main(f"train --env Breakout --strategy prune {SMALL}".split()) == 0
    printed, folder = capsys.readouterr().out, RunFolder(tmp_path / "runs" / "breakout-prune-1")
    summary = json.loads(folder.summary.read_text())
    score = f"{summary['test_return_mean']:.2f} +/- {summary['test_return_sem']:.2f}"
    for part in ("Backend: torch", "frames/s", "620 at the start", score, "curves.png", "policy.s"):
        assert part in printed
    assert "\x1b" not in printed

    for path in (folder.path, folder.policy):
        assert main(["evaluate", str(path)]) == 0
        assert score in capsys.readouterr().out
    assert main(["evaluate", str(folder.policy), "--env", "asterix"]) == 2
    assert "is a policy for breakout, not for asterix" in capsys.readouterr().err
    assert main(["evaluate", str(folder.policy), "--env", "MinAtar/Breakout-v1"]) == 2
    assert "has 6 actions, not 3" in capsys.readouterr().err


def test_a_terminal_gets_a_progress_bar(monkeypatch, capsys):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    assert main(f"train --env breakout {SMALL}".split()) == 0
    assert "\N{BOX DRAWINGS HEAVY HORIZONTAL}" in capsys.readouterr().out


@pytest.mark.slow
def test_the_short_flags_of_minatars_example(tmp_path, capsys):
    assert main(f"train -g breakout -o [red]run -v -a 0.001 -s -r -t {SMALL}".split()) == 0
    settings = recorded_settings(tmp_path / "[red]run")
    assert (settings.learning_rate, settings.keep_checkpoints) == (0.001, True)
    assert (settings.replay, settings.batch_size, settings.target_network) == (False, 1, False)
    printed = capsys.readouterr().out
    assert "frame 200: score" in printed and "Folder: [red]run" in printed
    assert main(["train", "-l", "[red]run", "--frames", "400"]) == 0
    assert RunFolder(tmp_path / "[red]run").read_summary()["frames"] == 400


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("trian", "Did you mean 'train'"),
        ("train", "--env breakout"),
        ("train --env brekout", "Did you mean 'breakout'"),
        ("train -g breakout --frame 5", "Did you mean '--frames'"),
        ("train -g breakout --patience 5", "Did you mean '--schedule.patience'"),
        ("train -g breakout --frames", "expected one argument"),
        ("train -g breakout --frames 0", "frames: 0 is not allowed. It must be greater than or"),
        ("train -g breakout --gamma 0,5", "decimal point"),
        ("train -g breakout --strategy growprune", "Did you mean 'grow-prune'"),
        ("train -g breakout --schedule.plan dendrite", "Did you mean 'dendrites'"),
        ("train -g breakout --strategy grow --schedule.layers hiden", "Did you mean 'hidden'"),
        ("train -g breakout --strategy prune --schedule.target-parameters 5", "target_parameters"),
        ("train -g breakout --device cuda:99", "--device cpu"),
        ("train -g breakout --replay-capacity 1e10", "Lower the capacity"),
        ("train -g breakout --network conv:99999x999999", "narrower"),
        ("train -g breakout --network mlp:999999999x999999999x999999999", "narrower"),
        ("train -g breakout --network no.such:thing", "Cannot import 'no.such'"),
        ("train -g breakout --network tests.runs.networks:forgets_to_convert", "Convert the obs"),
        ("train -g CartPole-v1 --network conv:4x4", "mlp:100"),
        ("train -g breakout -a -1e-3", "learning_rate: '-1e-3' is not allowed. It must be greater"),
        ("train -g breakout --lr 1", "Unknown flag '--lr'. See:"),
        ("train -g breakout --double-q False", "Unrecognized arguments: False"),
        ("train -g CartPole-v1 --recipe ppo -r", "replay: it is for DQN"),
        ("train -g CartPole-v1 --recipe ppo -t", "target_network: it is for DQN"),
        ("train -g breakout --network nets.py:make", "as in ideas:mine"),
        ("train -g breakout --network ./my/nets:make", "as in ideas:mine"),
        ("train -g breakout --network .nets:make", "package.module:name"),
        *(
            (f"train -g {module}:Mine-v0", "package.module:Name-v0")
            for module in ("", ".mine", "a:b", "mine.py", "./mine")
        ),
        ("train -g tests.runs.environments:Varid-v0", "Did you mean 'Varied-v0'"),
        ("evaluate ~no-such-user/file", "no policy file at ~no-such-user"),
        ("train --config missing.toml", "Cannot read missing.toml"),
        ("train --resume nowhere", "nowhere holds no run"),
        ("train --from nowhere", "nowhere holds no run"),
        ("evaluate nothing.safetensors", "no policy file"),
    ],
)
def test_bad_input_gets_one_line_and_writes_nothing(tmp_path, capsys, words, message):
    assert main(words.split()) == 2
    error = capsys.readouterr().err
    assert message in error and error.count("\n") == 1
    assert not list(tmp_path.iterdir())


def test_a_mistake_is_laid_at_the_file_only_if_it_is_there(tmp_path, capsys):
    (tmp_path / "my.toml").write_text('env = "breakout"\ngamma = 0.9\n[schedule]\nTries = 0')
    assert main(["train", "--config", "my.toml"]) == 2
    assert "error: my.toml: schedule.tries: 0" in capsys.readouterr().err
    assert main(["train", "--config", "my.toml", "--schedule.tries=1", "--gamma=2"]) == 2
    assert "error: gamma: '2'" in capsys.readouterr().err


@pytest.mark.slow
def test_runs_that_start_together_get_a_folder_each(monkeypatch):
    assemble = launch.assemble

    def overtaken(settings):
        if settings.seed == 1:
            assert main(f"train -g breakout --seed 2 {SMALL}".split()) == 0
        return assemble(settings)

    monkeypatch.setattr(launch, "assemble", overtaken)
    assert main(f"train -g breakout --seed 1 {SMALL}".split()) == 0
    seeds = {path.name: RunFolder(path).read_summary()["seed"] for path in Path("runs").iterdir()}
    assert seeds == {"breakout-static-1": 1, "breakout-static-2": 2}


@pytest.mark.filterwarnings("default:.*Overriding environment")
@pytest.mark.slow
def test_every_command_finds_an_environment_in_the_working_folder(monkeypatch, capsys):
    Path("local_games.py").write_text(
        "import gymnasium as gym\n"
        "cart = 'gymnasium.envs.classic_control:CartPoleEnv'\n"
        "gym.register('Local-v0', cart)\n"
        "gym.register('Misbuilt-v0', cart, kwargs={'wheels': 3})\n"
    )
    train = "train -g local_games:Local-v0 --frames 20 --test-episodes 1 -o run"
    for words in (train, "evaluate run --env local_games:Local-v0"):
        monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry])
        sys.modules.pop("local_games", None)
        assert main(words.split()) == 0
        printed = capsys.readouterr()
        assert "1 episode" in printed.out and "standard error" not in printed.out
    assert "warning: Overriding environment" in printed.err and "\x1b" not in printed.err
    assert main(["train", "-g", "local_games:Misbuilt-v0"]) == 2
    assert "'wheels'" in capsys.readouterr().err


def test_a_part_of_a_run_is_not_taken_for_a_damaged_run(capsys):
    assert main(f"train -g breakout -o run {SMALL}".split()) == 0
    folder = RunFolder(Path("run"))
    for part in (folder.checkpoint_at(300), folder.checkpoint, folder.policy):
        assert main(["train", "-l", str(part)]) == 2
        assert capsys.readouterr().err.endswith("is a part of a run. Give its folder: run\n")
    assert main(["train", "--from", str(folder.policy)]) == 2
    assert "it is of the kind 'policy'. Give a checkpoint file" in capsys.readouterr().err


def test_a_flag_that_a_file_would_undo_is_refused(capsys):
    RunFolder(Path("run")).write_settings(resolve({"env": "breakout"}), None)
    for flag, value in (("recipe", "reference"), ("strategy", "prune")):
        assert main(["train", "--config", "run/config.toml", f"--{flag}", value]) == 2
        assert f"error: {flag}: the file" in capsys.readouterr().err


@pytest.mark.slow
def test_a_run_that_ends_short_of_its_target_says_how_to_reach_it(capsys):
    short = "--strategy prune --schedule.target-parameters 300 --learning-starts 10 --episodes 3"
    assert main(f"train -g breakout -o run {SMALL} {short}".split()) == 1
    assert "no policy. Go on with: growrl train --resume run --episodes" in capsys.readouterr().err
    assert main(["train", "--resume", "run", "--episodes", "1000"]) == 0
    assert RunFolder(Path("run")).read_summary()["parameters"] <= 300
    assert "Note:" not in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "note", "flag"),
    [
        ("--learning-starts 500", "before its first update", "--frames"),
        (
            "--learning-starts 10 --update-every 4 --episodes 3 --strategy grow",
            "before its plan did",
            "--episodes",
        ),
    ],
)
def test_a_run_says_what_its_budget_left_undone(capsys, flags, note, flag):
    assert main(f"train -g breakout -o run {SMALL} {flags}".split()) == 0
    assert f"{note}. To train on: growrl train --resume run {flag}" in capsys.readouterr().out
    assert main(["train", "--resume", "run"]) == 0
    assert f"To extend it, add {flag} " in capsys.readouterr().out


def test_progress_ends_at_100_percent_when_a_rollout_passes_the_budget(capsys):
    ppo = "--recipe ppo --environments 2 --rollout-steps 16 --network mlp:4 --test-episodes 2"
    assert main(f"train -g CartPole-v1 {ppo} --frames 40".split()) == 0
    assert "frame 64 (100%)" in capsys.readouterr().out


@pytest.mark.slow
def test_a_reader_that_leaves_early_is_no_error_to_report():
    policy = Path(__file__).parents[2] / "checkpoints" / "breakout.safetensors"
    reading, writing = os.pipe()
    os.close(reading)
    command = [sys.executable, "-m", "growrl", "inspect", str(policy)]
    ended = subprocess.run(command, stdout=writing, stderr=subprocess.PIPE, text=True)
    os.close(writing)
    assert (ended.returncode, ended.stderr) == (1, "")


def test_memory_that_torch_cannot_get_stops_a_command_in_one_line(monkeypatch, capsys):
    monkeypatch.setattr(launch, "assemble", lambda _: torch.empty(2**60, dtype=torch.uint8))
    assert main(["train", "-g", "breakout"]) == 1
    assert capsys.readouterr().err.startswith("growrl: stopped: the memory ran out.")


def test_a_users_network_that_is_too_large_to_train_is_refused(monkeypatch, capsys):
    monkeypatch.setattr("growrl.memory._limits", lambda: [(1000, "this machine has")])
    assert main(["train", "-g", "breakout", "--network", "tests.runs.networks:linear"]) == 2
    assert "network: training tests.runs.networks:linear" in capsys.readouterr().err
