"""A program written against release 1's README and docs.

With the scenarios, it uses every name, argument, attribute and schedule setting that they name.
"""

import copy
import inspect
import json
import warnings
from collections import namedtuple

import gymnasium as gym
import pytest
import torch
from torch import nn

import growrl
from growrl.runtime import load_policy
from tests.release1.helpers import Loop, Net, loss, recorded, states, wrapped

# Each function's arguments in order, with their defaults. Those after `*` are named in a call.
SIGNATURES = {
    "wrap": lambda net, example_input: 0,
    "size": lambda net: 0,
    "add_dendrites": lambda net, layers=None, *, activation="tanh", max_dendrites=None,
    max_parameters=None, batches=None, loss=None, candidates=4, seed=None: 0,
    "widen": lambda net, layer=None, units=None, *, max_parameters=None, batches=None, loss=None,
    candidates=4, seed=None: 0,
    "prune": lambda net, ratio=None, *, target_parameters=None, layers=None, criterion="magnitude",
    what="units", batches=None, loss=None, seed=None: 0,
    "sparsify": lambda net, sparsity=None, *, target_parameters=None, layers=None, spread="erk": 0,
    "rewire": lambda net, batch, loss, *, fraction=0.1, layers=None, seed=None: 0,
    "recycle": lambda net, batch, *, threshold=0.0, layers=None, seed=None: 0,
    "distill": lambda net, teacher, batches, *, student=None, steps=2000, batch_size=128,
    learning_rate=None, temperature=0.02, value_weight=0.1, states=50_000, seed=None: 0,
    "register_layer": lambda layer_type, *, outputs, inputs=None, output_size=None,
    input_size=None, axis=-1: 0,
    "export": lambda net, path, dtype="float32", *, info=None: 0,
    "load": lambda path, *, into=None: 0,
    "Tracker": lambda net, schedule, *, optimizer, scheduler=None, followers=(), batches=None,
    loss=None, student=None, seed=None: 0,
}  # fmt: skip

# A value other than the default for each setting. A step's table takes those of the first set.
STEP_SETTINGS = {
    "trigger": "fixed", "patience": 3, "growth_patience": 0, "warmup": 1, "every": 4, "first": 5,
    "tolerance": 0.1, "min_gain": 0.01, "tries": 1, "repeats": 2, "lr_restart": None,
    "retry_lr_factor": 0.25, "layers": ("fc",), "placement": "all", "candidates": 2,
    "activation": "sigmoid", "units": 3, "prune_ratio": 0.3, "criterion": "activation",
    "prune_what": "dendrites", "sparsity": 0.5, "spread": "uniform", "stages": 2, "stage_every": 2,
    "rewire_ratio": 0.2, "dormant_threshold": 0.1, "distill_steps": 5, "distill_states": 64,
    "distill_lr": 0.01, "distill_value_weight": 0.0, "temperature": 0.1,
}  # fmt: skip
PLAN_SETTINGS = {
    "mode": "min", "window": 3, "confidence": 0.9, "cap_phases": True, "max_dendrites": 2,
    "max_parameters": 2000, "target_parameters": 300, "deadline": 0.5, "budget": 40,
}  # fmt: skip
STEPS = ["dendrites", "widen", "prune", "sparsify", "rewire", "recycle", "distill"]


class OwnError(Exception):
    pass


def test_the_public_names_are_still_there():
    assert {*SIGNATURES, "GrowrlError", "Schedule", "runtime"} <= set(growrl.__all__)
    assert issubclass(growrl.GrowrlError, ValueError)
    assert growrl.runtime.load_policy is load_policy and isinstance(growrl.__version__, str)


@pytest.mark.parametrize("name", SIGNATURES)
def test_a_function_keeps_its_arguments_their_order_and_their_defaults(name):
    old = inspect.signature(SIGNATURES[name]).parameters
    new = inspect.signature(getattr(growrl, name)).parameters
    for place, (key, argument) in enumerate(old.items()):
        if argument.kind is not argument.KEYWORD_ONLY:
            assert (list(new)[place], new[key].kind) == (key, argument.kind)
        assert argument.default in (argument.empty, new[key].default), key


def test_a_schedule_keeps_its_settings_and_their_defaults():
    given, defaults = STEP_SETTINGS | PLAN_SETTINGS, recorded("defaults")
    assert given.keys() == defaults.keys()
    for schedule, values in ((growrl.Schedule(), defaults), (growrl.Schedule(**given), given)):
        assert {key: getattr(schedule, key) for key in values} == values
    assert [step.step for step in growrl.Schedule().plan] == ["dendrites", "prune"]


@pytest.mark.filterwarnings("ignore")  # a setting that a step does not use may draw a warning
@pytest.mark.parametrize("name", STEPS)
def test_the_table_of_any_step_takes_every_step_setting(name):
    (step,) = growrl.Schedule(plan=[{"step": name, **STEP_SETTINGS}]).plan
    assert (step.step, step.patience, step.tries) == (name, 3, 1)


def test_a_plan_is_read_and_replaced():
    plan = ["dendrites", {"step": "prune", "criterion": "taylor", "stages": 4}]
    plan.append({"step": "distill", "network": "2x4"})
    schedule = growrl.Schedule(plan=plan, patience=3, target_parameters="5k")
    longer = schedule.replace(budget=200)
    assert (schedule.budget, longer.budget, longer.patience) == (None, 200, 3)
    assert longer.plan == schedule.plan and longer.target_parameters == 5000
    assert (longer.plan[1].criterion, longer.plan[1].stages) == ("taylor", 4)
    assert (longer.plan[2].step, longer.plan[2].network) == ("distill", "2x4")
    assert growrl.Schedule(plan=schedule.plan[1:]).plan == schedule.plan[1:]
    assert [step.step for step in schedule.replace(plan=", ".join(STEPS)).plan] == STEPS
    assert copy.deepcopy(schedule) == schedule != longer
    for mistake in ({"patience": 0}, {"patiense": 1}, {"plan": ["prun"]}, {"criterion": "best"}):
        with pytest.raises(growrl.GrowrlError):
            schedule.replace(**mistake)


def test_the_operations_page():
    net = nn.Sequential(nn.Linear(4, 64), nn.ReLU(), nn.Linear(64, 2))
    batch = torch.randn(256, 4)
    assert growrl.wrap(net, example_input=batch[:1]) is net
    growrl.add_dendrites(net, layers=["0"])
    growrl.widen(net, layer="0", units=8)
    change = growrl.prune(net, ratio=0.5, batches=batch)
    assert change.summary == "prune on 0: 938 to 470 parameters"
    assert repr(growrl.size(net)) == "Size(parameters=470, macs=396)"

    growrl.sparsify(net, sparsity=0.5)
    assert "0.dendrites.0" in dict(net.named_modules())
    assert "0.weight_mask" in dict(net.named_buffers())
    fresh = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2))
    details = growrl.distill(net, net, batch, student=fresh, steps=2).details
    assert 0 <= details["agreement"] <= 1 and details["value_error"] >= 0
    with pytest.raises(growrl.GrowrlError):
        growrl.prune(net, 0.5, layers="2")


def test_batches_and_seeds_come_in_several_forms():
    batch = namedtuple("Batch", "inputs")(states())
    forms = [states(), [states()], iter([states()]), states, batch, lambda: batch]
    removed = [
        growrl.prune(wrapped(), 0.5, criterion="activation", batches=form).details["removed"]
        for form in forms
    ]
    assert all(units == removed[0] for units in removed)

    nets, before = [wrapped(), wrapped()], torch.get_rng_state()
    for net in nets:
        growrl.widen(net, "fc", seed=torch.Generator().manual_seed(1))
    assert torch.equal(nets[0].fc.weight, nets[1].fc.weight)
    assert torch.equal(torch.get_rng_state(), before)


def test_a_layer_of_ones_own_is_left_alone_until_it_is_registered():
    class Dense(nn.Module):
        def __init__(self, inputs, units):
            super().__init__()
            self.inputs, self.units = inputs, units
            self.matrix = nn.Parameter(torch.randn(inputs, units))

        def forward(self, x):
            return x @ self.matrix

    def network():
        return nn.Sequential(nn.Linear(4, 8), Dense(8, 6), nn.Tanh(), nn.Linear(6, 2))

    with pytest.warns(growrl.surgery.LeftAloneWarning):
        growrl.wrap(network(), torch.zeros(1, 4))
    growrl.register_layer(
        Dense,
        outputs={"matrix": 1},
        inputs={"matrix": 0},
        output_size="units",
        input_size="inputs",
        axis=-1,
    )
    with warnings.catch_warnings(action="error"):
        net = growrl.wrap(network(), torch.zeros(1, 4))
    growrl.prune(net, 0.5)
    assert (net[1].inputs, net[1].units, net[1].matrix.shape) == (4, 3, (4, 3))


def test_the_trackers_reference(tmp_path):
    schedule = {"plan": ["dendrites", "prune"], "trigger": "never", "tries": 1}
    loop = Loop(schedule)
    tracker, optimizer = loop.tracker, loop.tracker.optimizer
    assert tracker.schedule == growrl.Schedule(**schedule) and tracker.best is None
    assert tracker.scheduler.optimizer is optimizer

    event = tracker.add_validation_score(returns=[1.0, 3.0])
    assert (event.restructured, event.complete, event.decisions) == (False, False, ())
    assert (tracker.best.validation, tracker.best.score, tracker.best.parameters) == (1, 2, 453)
    event = loop.validate(2.0, force=True)
    decision = event.decisions[0]
    assert event.restructured and tracker.phase == "growth" and tracker.decisions == event.decisions
    fields = ("kind", "step", "reason", "validation", "phase", "parameters")
    assert [json.loads(json.dumps(decision.to_json()))[key] for key in fields] == [
        "restructure", "dendrites", decision.reason, 2, "growth", growrl.size(loop.net).parameters
    ]  # fmt: skip
    assert decision.reason in str(decision)
    with pytest.raises(ValueError):
        tracker.add_validation_score(float("nan"))

    tracker.save(path=tmp_path / "tracker.safetensors")
    same, branch = Loop(schedule), Loop({"plan": ["sparsify"]})
    same.tracker.load_state_dict(state=tracker.state_dict())
    branch.tracker.load(path=tmp_path / "tracker.safetensors", new_plan=True)
    assert (same.tracker.decisions, branch.tracker.decisions) == (event.decisions, ())
    for other in (same, branch):
        assert torch.equal(other.net(states()), loop.net(states()))

    growrl.prune(loop.net, 0.5)
    assert growrl.size(loop.target) == growrl.size(loop.net)
    assert "restructure" in [decision.kind for decision in loop.validate(2.0).decisions]
    while not tracker.complete:
        event = loop.validate(2.0, force=True)
    assert event.complete and tracker.optimizer is optimizer
    best = tracker.best_network()
    assert best is not loop.net and growrl.size(best).parameters == tracker.best.parameters


@pytest.mark.parametrize("kind", [OwnError, ValueError, KeyError, RuntimeError])
@pytest.mark.parametrize("broken", ["batches", "loss"])
def test_an_error_from_the_users_own_function_keeps_its_type(broken, kind):
    def fail(*_):
        raise kind("mine")

    data = {"batches": states, "loss": loss, broken: fail}
    steps = ["dendrites", {"step": "prune", "criterion": "taylor"}]
    for step in steps + ["recycle", "distill"] * (broken == "batches"):
        loop = Loop({"plan": [step], "trigger": "never"}, **data)
        with pytest.raises(kind, match="mine") as raised:
            loop.validate(1.0, force=True)
        assert raised.type is kind
        assert (loop.tracker.decisions, growrl.size(loop.net).parameters) == ((), 453)
    with pytest.raises(kind, match="mine") as raised:
        growrl.prune(wrapped(), 0.5, criterion="taylor", **data)
    assert raised.type is kind


def test_the_policies_page(tmp_path):
    net, path, batch = wrapped(), tmp_path / "policy.safetensors", states()
    growrl.add_dendrites(net, layers="fc")
    growrl.export(net, path, dtype="float32", info={"env": "MinAtar/Breakout-v0"})
    values = net(batch).detach()

    policy = load_policy(path=path)
    assert isinstance(policy, growrl.runtime.Policy)
    assert policy.q_values(batch=batch.numpy()) == pytest.approx(values.numpy(), abs=1e-5)
    action = policy.act(observation=batch[0].numpy())
    assert type(action) is int and action == values[0].argmax()
    assert (policy.observation_shape, policy.dtype) == ((2, 4, 4), "float32")
    assert (policy.parameters, policy.macs) == (765, 1056)
    assert policy.info["env"] == "MinAtar/Breakout-v0"
    for loaded in (growrl.load(path), growrl.load(str(path), into=Net())):
        assert torch.allclose(loaded(batch), values, atol=1e-5)
        assert growrl.prune(loaded, 0.5).parameters_before == policy.parameters


def test_the_callback_for_stable_baselines3(tmp_path):
    sb3 = pytest.importorskip("stable_baselines3")
    from growrl.integrations.sb3 import TrackerCallback

    def learn(timesteps, **options):
        model = sb3.DQN("MlpPolicy", "CartPole-v1", learning_starts=10, buffer_size=100, seed=0)
        callback = TrackerCallback(
            schedule=growrl.Schedule(plan=[{"step": "distill", "network": "mlp:4x4"}], **quick),
            validation_env=gym.make("CartPole-v1", max_episode_steps=10),
            validate_every=10,
            episodes=2,
            verbose=0,
            **options,
        )
        model.learn(timesteps, callback=callback)
        return callback.tracker

    quick = {"target_parameters": 50, "distill_steps": 2, "distill_states": 32}
    tracker = learn(60)
    assert growrl.size(tracker.best_network()).parameters == 50
    tracker.save(tmp_path / "tracker.safetensors")
    assert learn(20, resume_from=tmp_path / "tracker.safetensors").decisions == tracker.decisions
