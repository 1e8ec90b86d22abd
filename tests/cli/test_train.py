import json
import subprocess
import sys

import pytest

from growrl.cli import COMMANDS, main
from growrl.runs.folder import RunFolder
from growrl.runs.settings import Settings
from growrl.tracking.schedule import Schedule

SMALL = "--network conv:2x4 --frames 0.3k --test_episodes 4 --validate-every 50"


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_help_imports_no_torch_and_lists_every_setting():
    program = (
        "import contextlib, sys, growrl.cli\n"
        f"for words in [[], *([name] for name in {list(COMMANDS)})]:\n"
        "    with contextlib.suppress(SystemExit): growrl.cli.main([*words, '--help'])\n"
        "assert not {'torch', 'numba'} & set(sys.modules)"
    )
    text = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert text.returncode == 0, text.stderr
    flags = [*Settings.model_fields, *(f"schedule.{key}" for key in Schedule.model_fields)]
    assert [flag for flag in flags if f"--{flag.replace('_', '-')}" not in text.stdout] == []


def test_train_then_evaluate(tmp_path, capsys):
    assert main(f"train --env Breakout --strategy prune {SMALL}".split()) == 0
    printed, folder = capsys.readouterr().out, RunFolder(tmp_path / "runs" / "breakout-prune-1")
    summary = json.loads(folder.summary.read_text())
    score = f"{summary['test_return_mean']:.2f} +/- {summary['test_return_sem']:.2f}"
    for part in ("Backend: fused", "frames/s", "620 at the start", score, "curves.png", "policy.s"):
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


def test_the_short_flags_of_minatars_example(tmp_path, capsys):
    assert main(f"train -g breakout -o [red]run -v -a 0.001 -s -r -t {SMALL}".split()) == 0
    settings = RunFolder(tmp_path / "[red]run").read_settings()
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
        ("train -g breakout --replay-capacity 1e13", "Lower the capacity"),
        ("train -g breakout --network conv:99999x999999", "narrower"),
        ("train -g breakout --network mlp:999999999x999999999x999999999", "narrower"),
        ("train -g breakout --network no.such:thing", "cannot import 'no.such'"),
        ("train -g breakout --network tests.runs.networks:forgets_to_convert", "Convert the obs"),
        ("train -g CartPole-v1 --network conv:4x4", "mlp:100"),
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
