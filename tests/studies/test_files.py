"""Study files: as people type them, and with mistakes, which must show before any run starts."""

from pathlib import Path

import pytest

from growrl.studies.spec import read_sweep
from growrl.studies.sweep import plan_sweep
from growrl.studies.tuning.plan import read_tuning
from tests.studies.helpers import SETTINGS, growrl, study

GAMES = 'games = "CartPole-v1"\n'
HEAD = GAMES + SETTINGS
ARMS = HEAD + "[arms.dense]\n[arms.last]\n"
SPACE = HEAD + "[tune]\ndefault_space = false\n[space]\n"
SCRATCH = ARMS + 'size = "50%"\ncontrols = "scratch"\n[scratch]\n'

SWEEP_MISTAKES = [
    (ARMS + "lerning_rate = 0.1", "arm 'last': lerning_rate: no such setting. Did you mean"),
    (ARMS + "patience = 3", "Did you mean 'schedule.patience'?"),
    (ARMS + "schedule.plan = ['prnue']", "Did you mean 'prune'?"),
    (ARMS + "schedule.plan = [{ step = 'prune', layers = ['fc9'] }]", "fc9"),
    (ARMS, "the arms 'dense' and 'last' would be the same run"),
    (ARMS + "strategy = 'prune'\nschedule.plan = []\nbranch_at = 200", "would be the same run"),
    (ARMS + "gamma = 0.5\nclip = 0.1", "arm 'last': clip: it would have no effect"),
    (HEAD + "clip = 0.1\n[arms.a]", "settings: clip: it would have no effect"),
    (ARMS + "schedule = { plan = 'prune', trigger = 'fixed', first = 99 }", "does not fit"),
    (ARMS + "gamma = 2", "gamma: 2 is not allowed"),
    (ARMS + "network = 'conv:4x8'", "Use a network such as mlp:100"),
    (ARMS + "control = 'dense'", "Did you mean 'controls'?"),
    (ARMS + "controls = ['scrach']", "Did you mean 'scratch'?"),
    (ARMS + "controls = 'no-dendrites'", "its plan has no dendrites step"),
    (ARMS + "size = 5", "target_parameters"),
    (ARMS + "size = ['50%', 0.5]", "0.5 is given twice"),
    (ARMS + "size = ['50%', 57]", "'last 50%' and 'last 57' would be the same run"),
    (ARMS + "size = 5\nstrategy = 'static'", "mlp:16 cannot be scaled to 5 parameters"),
    (ARMS + "strategy = 'compress'", "a compress arm needs one"),
    (ARMS + "strategy = 'compress'\nsize = 114", "the teacher has only 114 parameters"),
    (ARMS + "strategy = 'compress'\nsize = 50\nframes = 9", "as in compress.frames"),
    (ARMS + "strategy = 'compress'\nsize = 50\ncompress.round = 1", "Did you mean 'rounds'?"),
    (ARMS + "strategy = 'compress'\ncompress.target_macs = [9, 8]", "one budget of each kind"),
    (ARMS + "strategy = 'compres'\ncompress.rounds = 1", 'it must be "compress"'),
    ("beside = 'nowhere'\n" + ARMS, "beside: nowhere holds no study"),
    (ARMS + "size = '0,5%'", "Use a decimal point"),
    (ARMS + "size = '1%'", "target_parameters"),
    (ARMS + "size = 0.5\nschedule.target_parameters = 50", "Give one of the two"),
    (ARMS + "seed = 3", "Use `seeds`"),
    (ARMS + "seeds = []", "give 1 to 10,000 seeds"),
    (ARMS + "gamma = 0.5\nbranch_at = 800", "less than `frames`"),
    (ARMS + "gamma = 0.5\nbranch_at = 270", "a multiple of 100, such as 300"),
    (ARMS + "network = 'mlp:8'\nbranch_at = 200", "or give branch_at = 0"),
    (ARMS + "[arms.lr0.5]", 'in quotes: [arms."lr0.5"]'),
    (ARMS + "[game_settings.freeway]", "'freeway' is not in `games`"),
    (ARMS + "[game_settings.CartPole-v1]\nfarmes = 3", "Did you mean 'frames'?"),
    (SCRATCH + "learning_rates = []", "scratch.learning_rates: the list is empty"),
    (SCRATCH + "shapes = ['mlp:8', 'my.module:net']", "cannot be scaled"),
    (SCRATCH + "grid_seeds = [0]", "cannot be chosen on it too"),
    ("seeds = [1, 1]\n" + ARMS, "1 is given twice"),
    ("seeds = 0\n" + ARMS, "give 1 to 10,000 seeds"),
    ("frames = 500\n" + ARMS, "Put it under [settings]"),
    ("baseline = 'dens'\n" + ARMS + "gamma = 0.5", "Did you mean 'dense'?"),
    (ARMS.replace('"CartPole-v1"', "[]"), "the list is empty"),
    (ARMS.replace('"CartPole-v1"', '["CartPole-v1", "brekout"]'), "Did you mean 'breakout'?"),
    (HEAD + "seeds = 3\n[arms.dense]", "move it to the top"),
    (HEAD + "[arm.dense]", "Did you mean 'arms'?"),
    (HEAD + "[tune]", "growrl tune"),
    (HEAD, "give one table for each arm"),
]
TUNING_MISTAKES = [
    (SPACE + "gama = [0.9]", "space.gama: no such setting. Did you mean 'gamma'?"),
    (SPACE + "gamma = []", "the list is empty"),
    (SPACE + "gamma = { low = 0.9, high = 0.5 }", "the range is empty"),
    (SPACE + "gamma = { low = 0.5, high = 1.5 }", "1.5 is not allowed"),
    (SPACE + "gamma = { low = 0, high = 1, log = true }", "must start above 0"),
    (SPACE + 'size = { low = "10%", high = 90 }', "one end is a count and the other a share"),
    (SPACE + "gamma = { low = 0.5 }", "high: this setting is required"),
    (SPACE + "gamma = 0.9", "belongs under [settings]"),
    (SPACE + "loss = { low = 'huber', high = 'mse' }", "only numbers make a range"),
    (SPACE + "schedule.activation = ['tanh', 'rleu']", "Did you mean 'relu'?"),
    (SPACE + "seed = [1, 2]", "every trial spans all `seeds`"),
    ("branch_at = 200\n" + SPACE + "network = ['mlp:16', 'mlp:8']", "or give branch_at = 0"),
    (SPACE, "it is empty"),
    (SPACE + "schedule.activation = ['tanh', 'relu']", "no effect on any trial"),
    (
        SPACE.replace("[tune]", "schedule = { plan = 'prune', trigger = 'fixed' }\n[tune]")
        + "schedule.every = [2, 99]",
        "space.schedule.every: schedule: it does not fit",
    ),
    (HEAD + "[tune]\ntrails = 3", "Did you mean 'trials'?"),
    (HEAD + "[tune]\nobjective = 'parto'", "Did you mean 'pareto'?"),
    (HEAD + "[tune]\nfresh_seeds = [1000]", "the trials use seed 1000"),
    (ARMS, "growrl sweep"),
]
MISTAKES = [("sweep", *case) for case in SWEEP_MISTAKES]
MISTAKES += [("tune", *case) for case in TUNING_MISTAKES]


@pytest.mark.parametrize(("kind", "text", "message"), MISTAKES, ids=[m[2] for m in MISTAKES])
def test_a_mistake_is_reported_before_anything_is_written(out, kind, text, message):
    ended = study(kind, out, text)
    assert message in ended.text
    assert ended.text.startswith(f"growrl: error: {out}.toml: ")
    assert ended.text.count("\n") == 1
    assert (ended.status, ended.tasks, out.exists()) == (2, [], False)


CLEAN = """games = ["breakout", "space_invaders"]
seeds = [0, 1]
branch_at = 1000
[settings]
frames = 5000
network = "conv:2x8"
replay_capacity = 100
[arms."Réduit"]
size = 0.5
controls = ["dense", "no-dendrites"]
schedule = { plan = ["dendrites", "prune"] }
"""
TYPED = """# My study
Games = "Breakout, Space-Invaders"
SEEDS = "2"
branch-at = "1k"

[Settings]
  Frames = 5e3   # short
  network = "conv:2x8"
  replay-capacity = 1_00

[Arms."Réduit"]
Size = "50 %"
Controls = "Dense, no dendrites"

[Arms."Réduit".Schedule]
Plan = "dendrites, Prune"
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    "data",
    [
        TYPED.encode(),
        TYPED.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
    ],
    ids=["typed", "windows", "utf-16"],
)
def test_a_sweep_means_the_same_however_it_is_typed(tmp_path, data):
    path = tmp_path / "study.toml"
    path.write_text(CLEAN, encoding="utf-8")
    expected = plan_sweep(path).manifest
    path.write_bytes(data)
    assert plan_sweep(path).manifest == expected
    assert len(expected.runs) == 12


@pytest.mark.parametrize(
    "space",
    [
        'schedule.patience = { low = 2, high = "1k" }',
        '"Schedule.Patience" = { Low = 2.0, High = 1e3 }',
        "[space.schedule.patience]\nlow = 2\nhigh = 1_000",
    ],
)
def test_a_range_means_the_same_however_it_is_typed(out, space):
    text = SPACE.replace("[tune]", "schedule.plan = 'prune'\n[tune]") + space
    assert "schedule.patience  2 to 1,000\n" in study("tune", out, text, "--dry-run").text


@pytest.mark.parametrize(("typed", "size"), [("'5%'", 0.05), ("0.05", 0.05), ("1320", 1320)])
def test_a_tunings_size_is_a_share_or_a_count_like_an_arms(tmp_path, typed, size):
    (path := tmp_path / "study.toml").write_text(f"{HEAD}[tune]\nsize = {typed}")
    assert read_tuning(path).tune.size == size


def test_counted_seeds_keep_choosing_apart_from_reporting(tmp_path):
    path = tmp_path / "study.toml"
    path.write_text(f"seeds = 2\n{HEAD}[tune]\nfresh_seeds = 2")
    assert (read_tuning(path).seeds, read_tuning(path).fresh_seeds) == ((1000, 1001), (1002, 1003))
    path.write_text(f"seeds = 2\n{SCRATCH}grid_seeds = 2")
    assert read_sweep(path).seeds == (0, 1)
    assert read_sweep(path).scratch.grid_seeds == (1_000_000, 1_000_001)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["sweep", "tune"])
def test_the_quick_studies_pass_their_checks(out, kind):
    path = Path(__file__).parents[2] / "examples" / f"quick-{kind}.toml"
    ended = growrl(kind, path, "--dry-run")
    assert ended.status == 0, ended.text
