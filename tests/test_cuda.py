"""What only a real GPU can show: its rounding, its generator, and files that leave it.

These tests are skipped on other machines, where `test_devices.py` stands in for them.
"""

import copy
import os
import subprocess
import sys

import pytest
import torch
from torch.testing import assert_close

import growrl
from growrl import surgery
from growrl.errors import InterruptedWorkError
from growrl.runs import launch
from growrl.runs.folder import RunFolder
from growrl.runs.recipes import resolve
from growrl.surgery.analysis.calling import map_tensors
from tests.runs.helpers import TINY, Listener, kinds, outcome, tiny
from tests.surgery.helpers import loss, open_gates, outputs, train, wrap_quietly, wrapped
from tests.surgery.zoo import ZOO

DEVICE = "cuda"
pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch sees no GPU."),
    # Several of the networks have layers that are meant to be left alone, as on the CPU.
    pytest.mark.filterwarnings("ignore::growrl.surgery.LeftAloneWarning"),
]
# Convolutions on a GPU round their factors to ten bits.
ROUNDING = {"rtol": 1e-2, "atol": 1e-3}


@pytest.mark.parametrize("name", ZOO)
def test_a_network_is_understood_as_on_the_cpu_and_can_grow_shrink_and_leave(name, tmp_path):
    case = ZOO[name]
    net = wrap_quietly(case.build().to(DEVICE), case.inputs(2))
    batch = map_tensors(lambda tensor: tensor.to(DEVICE), case.inputs(16))
    assert surgery.describe(net) == surgery.describe(wrapped(name))
    rig = surgery.TrainState(net, torch.optim.Adam, [copy.deepcopy(net)])
    train(rig, batch)
    before = outputs(net, batch)
    for kind in ("additive", "sparse", "gating"):
        growrl.add_dendrites(net, kind=kind, seed=0)
        assert_close(outputs(net, batch), before, **ROUNDING)
    train(rig, batch)
    if case.prunable:
        growrl.widen(net, candidates=1, batches=batch, loss=loss, seed=0)
        train(rig, batch)
        growrl.prune(net, 0.3, criterion="taylor", batches=batch, loss=loss, seed=0)
    growrl.sparsify(net, 0.3)
    train(rig, batch)
    growrl.export(net, tmp_path / "policy.safetensors")
    loaded = growrl.load(tmp_path / "policy.safetensors", into=case.build(1))
    assert_close(outputs(loaded, case.inputs(16)), outputs(net, batch).cpu(), **ROUNDING)


@pytest.mark.parametrize("kind", ["additive", "sparse", "gating"])
@pytest.mark.parametrize("name", ["built_in_conv", "batch_norm", "dueling"])
def test_a_policy_runs_and_converts_without_the_gpu(name, kind, tmp_path):
    net, batch = (
        wrap_quietly(ZOO[name].build().to(DEVICE), ZOO[name].inputs(2)),
        ZOO[name].inputs(8),
    )
    growrl.add_dendrites(net, kind=kind, seed=0)
    open_gates(net.cpu())
    expected = outputs(net, batch)
    growrl.export(net.to(DEVICE), tmp_path / "policy.safetensors")
    growrl.export(net, tmp_path / "policy.onnx")
    assert_close(outputs(growrl.load(tmp_path / "policy.safetensors"), batch), expected)


def plan(*steps, **more):
    return {"schedule": {"plan": list(steps), "target_parameters": None, **more}}


FIXED = {"trigger": "fixed", "every": 2, "tries": 1}
SHORT = {key: TINY[key] for key in ("frames", "validate_every", "validation_episodes")}
RUNS = {
    "rollback": lambda: tiny(),
    "dropout": lambda: tiny(network="tests.runs.networks:with_dropout"),
    "rainbow": lambda: tiny(noisy=True, dueling=True, prioritized=True),
    "twin": lambda: tiny(**plan("widen", "sham", verdict="twin")),
    "grow": lambda: tiny(network="conv:2x6+norm", **plan("grow", "trim", verdict="lenient")),
    "student without the norm": lambda: tiny(
        network="conv:4x8+norm",
        **plan({"step": "distill", "network": "conv:2-1x4"}, distill_steps=20, distill_states=256),
    ),
    "student that learns from its return": lambda: tiny(
        reinforce_frames=200, **plan("distill", distill_steps=20, distill_states=256)
    ),
    "rigl": lambda: resolve(
        {key: value for key, value in TINY.items() if key != "schedule"},
        {"strategy": "rigl", "periodic_every": 100},
    ),
    "dendrites": lambda: tiny(
        **plan(*({"step": "dendrites", "kind": k} for k in ("sparse", "gating")), verdict="always")
    ),
    "sparse": lambda: tiny(**plan("sparsify", "rewire", "recycle")),
    "thin": lambda: tiny(
        **plan("thin", target_parameters=600, distill_steps=20, distill_states=256)
    ),
    "start-small": lambda: resolve(
        {key: value for key, value in TINY.items() if key not in ("schedule", "network")},
        {"strategy": "start-small", "schedule": {"max_parameters": 2000}},
    ),
    "ppo": lambda: resolve(
        SHORT,
        {"env": "CartPole-v1", "recipe": "ppo", "environments": 2, "rollout_steps": 10},
        plan("dendrites", "prune", **FIXED),
    ),
    "pixels": lambda: resolve(
        SHORT,
        {"env": "PongNoFrameskip-v4", "recipe": "atari-small", "learning_starts": 100},
        {"episode_limit": 20, "test_episodes": 2, "replay_capacity": 500},
        plan("dendrites", "prune", **FIXED),
    ),
    "atari": lambda: resolve(
        SHORT,
        {"env": "PongNoFrameskip-v4", "episode_limit": 20, "test_episodes": 2, "batch_size": 8},
        {"recipe": "atari"},
        plan("widen", "prune", **FIXED),
    ),
}


@pytest.mark.parametrize("name", RUNS)
def test_a_run_resumes_bit_for_bit(name, tmp_path):
    settings = RUNS[name]().replace(device=DEVICE)
    launch.start(settings, tmp_path / "straight")
    assert len(kinds(tmp_path / "straight")) > 1
    with pytest.raises(InterruptedWorkError):
        launch.start(settings, tmp_path / "stopped", Listener(stop_at=400))
    launch.resume(tmp_path / "stopped")
    assert outcome(tmp_path / "stopped") == outcome(tmp_path / "straight")


def test_a_run_goes_on_where_there_is_no_gpu_and_comes_back(tmp_path):
    def without_a_gpu(*arguments):
        command = [sys.executable, "-m", "growrl", *map(str, arguments)]
        environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
        return subprocess.run(command, env=environment, capture_output=True, text=True)

    launch.start(tiny(device=DEVICE), tmp_path)
    assert without_a_gpu("evaluate", tmp_path).returncode == 0
    assert "--device cpu" in without_a_gpu("train", "--resume", tmp_path, "--frames", 1800).stderr
    done = without_a_gpu("train", "--resume", tmp_path, "--frames", 1800, "--device", "cpu")
    assert RunFolder(tmp_path).read_summary()["frames"] == 1800, done.stderr
    assert launch.resume(tmp_path, {"frames": 2000, "device": DEVICE})["frames"] == 2000


def test_evaluate_repeats_the_test_of_a_run(tmp_path):
    summary = launch.start(tiny(device=DEVICE), tmp_path)
    assert growrl.evaluate(tmp_path).mean == summary["test_return_mean"]
