import pytest

from growrl.errors import GrowrlError
from growrl.runs.folder import RunFolder
from growrl.runs.recipes import RECIPES, resolve
from growrl.runs.strategies import PLANS
from growrl.runs.toml_files import read_settings
from tests.runs.helpers import recorded_settings

CLEAN = """# é
env = "space_invaders"
frames = 1000000
batch_size = 64
[schedule]
max_dendrites = 2
"""


def settings_in(tmp_path, data):
    path = tmp_path / "mes réglages.toml"
    path.write_bytes(data.encode() if isinstance(data, str) else data)
    return resolve(read_settings(path))


def test_the_reference_recipe():
    settings = resolve({"env": "breakout", "recipe": "reference", "strategy": "dendrites"})
    expected = {
        **{"network": "conv:16x128", "frames": 5_000_000, "batch_size": 32, "gamma": 0.99},
        **{"replay_capacity": 100_000, "learning_starts": 5_000, "update_every": 1, "n_step": 1},
        **{"target_every": 1_000, "target_tau": 1, "loss": "huber", "double_q": False},
        **{"epsilon_start": 1, "epsilon_end": 0.1, "epsilon_frames": 100_000, "decay_to": 1},
        **{"optimizer": "rmsprop", "learning_rate": 2.5e-4, "rmsprop_alpha": 0.95},
        **{"optimizer_eps": 0.01, "centered": False, "scheduler": "plateau"},
        **{"scheduler_patience": 5, "scheduler_factor": 0.5, "scheduler_floor": 0.1},
        **{"score_every": 1_000, "score_smoothing": 0.01},
    }
    assert settings.model_dump(include=set(expected)) == expected
    phases = {"trigger": "plateau", "patience": 25, "growth_patience": None, "warmup": 5}
    assert settings.schedule.model_dump(include={*phases, "cap_phases"}) == phases | {
        "cap_phases": True
    }


def test_later_layers_win_key_by_key():
    file = {"env": "freeway", "n-step": 5, "seed": 1, "schedule": {"patience": 7, "tries": 3}}
    settings = resolve(file, {"seed": "2", "schedule": {"tries": "1"}})
    assert (settings.recipe, settings.optimizer, settings.n_step) == ("large-batch", "adam", 5)
    assert (settings.seed, settings.schedule.patience, settings.schedule.tries) == (2, 7, 1)


def test_a_plan_on_pong_fits_in_the_fewest_frames_that_its_episodes_can_take():
    settings = resolve({"env": "PongNoFrameskip-v4", "recipe": "atari", "strategy": "prune"})
    assert settings.schedule.budget * settings.validate_every == 500 * 3_000


def test_a_short_budget_scales_the_schedule():
    settings = resolve({"env": "breakout", "strategy": "grow", "frames": "65k"})
    assert (settings.validate_every, settings.schedule.budget) == (2_000, 30)
    assert (settings.schedule.patience, settings.schedule.warmup) == (4, 1)
    assert (settings.decay_start, settings.decay_end) == (32_500, 65_000)


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("strategy", PLANS)
@pytest.mark.parametrize("frames", [1, 999, 3_000_000])
def test_config_toml_gives_the_same_settings_back(tmp_path, recipe, strategy, frames):
    limit = {"schedule": {"max_parameters": 6600}} if strategy == "start-small" else {}
    if strategy != "static" and not PLANS[strategy]:
        limit = {"schedule": {"target_parameters": 6600}}  # A share needs a network that fits.
    env = "ALE/Pong-v5" if "atari" in recipe else "asterix"
    given = {"env": env, "recipe": recipe, "strategy": strategy, "frames": frames}
    settings = resolve(given | limit)
    folder = RunFolder(tmp_path)
    folder.write_settings(settings, None)
    assert recorded_settings(folder.path) == settings == resolve(read_settings(folder.config))


@pytest.mark.parametrize(
    "data",
    [
        *(CLEAN.encode(name) for name in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be")),
        *(CLEAN.replace("\n", end) for end in ("\r\n", "\r")),
        *(
            CLEAN.replace("1000000", count)
            for count in ("1e6", "1_000_000", '"1M"', '"1000k"', '"1,000,000"', "1000000.0")
        ),
        *(CLEAN.replace("space_invaders", game) for game in ("space-invaders", "SpaceInvaders")),
        CLEAN.replace("batch_size", "Batch-Size").replace("max_d", "max-d").replace("[s", "[S"),
    ],
)
def test_files_as_people_save_and_type_them(tmp_path, data):
    assert settings_in(tmp_path, data) == settings_in(tmp_path, CLEAN)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("frame = 10", "frame: no such setting. Did you mean 'frames'"),
        ("patience = 10", "Did you mean 'schedule.patience'"),
        ("[schedule]\npatiense = 3", "schedule.patiense: no such setting. Did you mean 'patience'"),
        ('gamma = "0,5"', "gamma: '0,5' is ambiguous. Use a decimal point"),
        ("gamma = 0,5", "'gamma = 0,5' is not TOML: .*line 2.*gamma = 0.5"),
        ("gamma = 1.5", "gamma: 1.5 is not allowed. It must be less than or equal to 1"),
        ("gamma = nan", "gamma: nan is not allowed"),
        ("gamma = true", "gamma: .*number"),
        ("frames = 1.5", "frames: '1.5' is not a whole number"),
        ('frames = "5.000"', "frames: '5.000' is ambiguous"),
        ("frames = 5.000", "frames: .*5.000.* is ambiguous"),
        ("frames = 500k", 'is not TOML.*frames = "500k"'),
        ("double_q = True", "is not TOML.*noisy = true"),
        ('recipe = "refrence"', "Did you mean 'reference'"),
        ('network = "conv:0x8"', "network: .*widths of at least 1"),
        ("n-step = 2\nn_step = 3", "'n_step' is given twice"),
        ("replay = false\nn_step = 3", "n_step: without replay it can only be 1"),
        ("centered = true", "only RMSprop"),
        ("schedule = 3", "schedule: it must be a table"),
        ("format = 2", "Upgrade growrl"),
    ],
)
def test_mistakes_name_the_cause_and_the_fix(tmp_path, line, message):
    with pytest.raises(GrowrlError, match=message):
        settings_in(tmp_path, f'env = "breakout"\n{line}\n')


def test_a_file_in_another_encoding_is_told_so(tmp_path):
    with pytest.raises(GrowrlError, match=r"réglages.toml: it is not UTF-8 text"):
        settings_in(tmp_path, CLEAN.encode("cp1252"))
