"""A step on trial against a twin: the verdict, the takeover, saving, and mistakes in the loop."""

import copy
import json
import random
from pathlib import Path

import pytest
import torch
from torch.optim.lr_scheduler import ExponentialLR

import growrl
from tests.tracking.training import Run, inputs, loss, same

TWIN = {"verdict": "twin", "trigger": "fixed", "first": 1, "every": 8, "tries": 1}
VERDICTS = ("keep", "undecided", "rollback")
GROW = {**TWIN, "plan": ["widen"], "growth_patience": 0}


class TwinRun(Run):
    def __init__(self, schedule, **given):
        super().__init__(schedule, scheduler=lambda o: ExponentialLR(o, 0.9), **given)

    def train(self, steps=2):
        for _ in range(steps):
            self.clock += 1
            for net, (target,), optimizer in self.tracker.learners:
                optimizer.zero_grad()
                loss(net, inputs(self.clock)).backward()
                optimizer.step()
                with torch.no_grad():
                    for old, new in zip(target.parameters(), net.parameters(), strict=True):
                        old.lerp_(new, 0.5)

    def play(self, twins, leads):
        """One validation for each pair. Returns the verdicts among the decisions."""
        found = []
        for level, lead in zip(twins, leads, strict=False):
            self.train()
            twin = self.tracker.twin and level
            found += self.tracker.add_validation_score(level + lead, twin=twin).decisions
            self.check()
        return [decision for decision in found if decision.kind in VERDICTS]


@pytest.mark.slow
@pytest.mark.parametrize("step", ["widen", "deepen", "dendrites", "sham", "prune", "sparsify"])
def test_a_step_that_loses_twice_costs_no_learning(step):
    plain = TwinRun({"plan": []})
    tried = TwinRun({**TWIN, "plan": [step], "every": 2, "tries": 2})
    verdicts = tried.play([10] * 22, [-5] * 22)
    plain.play([10] * 22, [0] * 22)
    assert [verdict.kind for verdict in verdicts] == ["rollback"] * 2
    assert tried.tracker.twin is None and same(tried.everything(), plain.everything())


def test_a_rising_score_keeps_useless_growth_by_history_and_not_against_a_twin():
    rising = range(10, 100, 10)
    (by_history,) = TwinRun({**GROW, "verdict": "history"}).play(rising, [0] * 9)
    (by_twin,) = TwinRun(GROW).play(rising, [0] * 9)
    assert (by_history.kind, by_twin.kind) == ("keep", "rollback")
    assert by_history.details["difference"] > by_history.details["margin"]
    assert by_twin.details["difference"] == 0 and "the twin takes over" in by_twin.reason


@pytest.mark.parametrize("mode, sign", [("max", 1), ("min", -1)])
def test_a_steady_lead_is_kept_however_the_score_of_both_swings(mode, sign):
    dice = random.Random(0)
    run = TwinRun({**GROW, "mode": mode})
    (verdict,) = run.play([dice.uniform(-30, 30) for _ in range(9)], [3 * sign] * 9)
    assert verdict.kind == "keep" and verdict.details["difference"] == pytest.approx(3)
    assert run.tracker.twin is None and run.size > TwinRun(GROW).size


@pytest.mark.parametrize("lead, kind", [(-4, "keep"), (-9, "rollback")])
def test_a_cut_may_trail_its_twin_by_the_tolerance(lead, kind):
    (verdict,) = TwinRun({**TWIN, "plan": ["prune"]}).play([100] * 9, [lead] * 9)
    assert verdict.kind == kind


@pytest.mark.parametrize(
    "verdict, leads, kind",
    [("twin", [-40, 10], "keep"), ("lenient", [-40, 10], "rollback"), ("lenient", [-4], "keep")],
)
def test_under_a_lenient_verdict_noise_excuses_no_loss_of_a_cut(verdict, leads, kind):
    (found,) = TwinRun({**TWIN, "plan": ["prune"], "verdict": verdict}).play([100] * 9, leads * 9)
    assert found.kind == kind


@pytest.mark.parametrize(
    "leads, strict, lenient",
    [
        ([8, 10], "keep", "keep"),
        ([-9, 15], "rollback", "undecided"),  # The noise leaves room for a gain, and for none.
        ([1, 2], "rollback", "rollback"),  # It is surely ahead, and surely by too little.
        ([0], "rollback", "rollback"),
        ([-20, -10], "rollback", "rollback"),
    ],
)
def test_a_lenient_verdict_keeps_undecided_growth_and_never_calls_it_a_gain(leads, strict, lenient):
    for verdict, kind in (("twin", strict), ("lenient", lenient)):
        run = TwinRun({**GROW, "verdict": verdict, "min_gain": 0.05})
        (found,) = run.play([100] * 9, leads * 9)
        assert found.kind == kind
        assert (run.size > TwinRun(GROW).size) == (kind != "rollback")
        assert (found.details["difference"] > found.details["margin"]) == (kind == "keep")


@pytest.mark.parametrize("lead, kind", [(0, "undecided"), (-3, "rollback")])
def test_while_the_twin_still_improves_only_harm_undoes_lenient_growth(lead, kind):
    run = TwinRun({**GROW, "verdict": "lenient", "min_gain": 0.05})
    (verdict,) = run.play(range(10, 100, 10), [lead] * 9)
    assert verdict.kind == kind


def test_a_cut_to_the_target_needs_no_twin():
    run = TwinRun({**TWIN, "plan": ["prune"], "target_parameters": 300})
    run.play([1], [0])
    assert run.size <= 300 and run.tracker.twin is None


def test_the_twin_can_be_the_best_network_and_is_in_history_and_plot():
    run = TwinRun(GROW)
    run.play([1, 2, 50], [0, 0, -49])
    best = copy.deepcopy(run.tracker.twin.net.state_dict())
    run.play([2] * 6, [-1] * 6)
    assert same(dict(run.tracker.best_network().state_dict()), dict(best))
    assert [row["twin_score"] for row in run.tracker.history[:3]] == [None, 2, 50]
    lines = {line.get_label(): line for line in run.tracker.plot().axes[0].lines}
    assert list(lines["unchanged twin"].get_ydata()[1:3]) == [2, 50]


@pytest.mark.parametrize("lead", [-1, 5])
@pytest.mark.parametrize("stop", [2, 5])
def test_it_resumes_bit_for_bit_in_either_phase(tmp_path, stop, lead):
    schedule = {**TWIN, "plan": ["dendrites"], "every": 3}
    straight, resumed = TwinRun(schedule), TwinRun(schedule, init=1)
    straight.play([10] * stop, [lead] * stop)
    straight.tracker.save(tmp_path / "tracker")
    resumed.tracker.load(tmp_path / "tracker")
    resumed.clock = straight.clock
    assert straight.play([10] * 6, [lead] * 6) == resumed.play([10] * 6, [lead] * 6) != []
    assert same(straight.everything(), resumed.everything())


def test_an_optimizer_function_that_names_the_network_s_layers_serves_the_twin_too():
    net = growrl.wrap(torch.nn.Sequential(torch.nn.Linear(2, 2)), torch.zeros(1, 2))
    tracker = growrl.Tracker(
        net,
        growrl.Schedule(plan=["sham"], verdict="twin"),
        optimizer=lambda _: torch.optim.SGD(net[0].parameters(), lr=0.5),
    )
    tracker.add_validation_score(1, force=True)
    (group,) = tracker.twin.optimizer.param_groups
    assert list(map(id, group["params"])) == list(map(id, tracker.twin.net.parameters()))


def test_a_loop_that_forgets_the_twin_is_told_and_loses_nothing():
    run = TwinRun(GROW)
    with pytest.raises(growrl.GrowrlError, match="none does"):
        run.tracker.add_validation_score(1, twin=1)
    run.play([1], [0])
    state = copy.deepcopy(run.tracker.state_dict())
    with pytest.raises(growrl.GrowrlError, match=r"Train each of tracker\.learners"):
        run.tracker.add_validation_score(1)
    with pytest.raises(growrl.GrowrlError, match="finite"):
        run.tracker.add_validation_score(1, twin=float("nan"))
    assert same(run.tracker.state_dict(), state)


def test_a_failing_trigger_leaves_the_twin_and_its_scheduler_as_they_were():
    run = TwinRun(
        {**GROW, "first": None, "every": 10, "trigger": lambda p: 1 / (p.scores[-1] - 2) < 0}
    )
    run.play([1], [0])
    state = copy.deepcopy(run.tracker.state_dict())
    with pytest.raises(growrl.PluginError):
        run.tracker.add_validation_score(2, twin=7)
    assert same(run.tracker.state_dict(), state)


def test_a_sham_keeps_the_outputs_and_can_learn_nothing_but_a_bias():
    run = TwinRun({**TWIN, "plan": ["sham"]})
    run.train()
    before = run.net(inputs(0))
    run.tracker.add_validation_score(1)
    assert torch.equal(run.net(inputs(0)), before) and run.tracker.phase == "growth"
    run.train(5)
    x = torch.randn(7, 12)
    added = run.net.head(x) - torch.nn.functional.linear(x, run.net.head.weight, run.net.head.bias)
    assert added.abs().min() > 0
    torch.testing.assert_close(added, added[:1].expand(7, 3))


def test_a_file_that_0_2_saved_in_a_twins_trial_goes_on_as_it_did_there():
    saved = Path(__file__).parents[1] / "fixtures" / "tracker-v2" / "twin-trial.safetensors"
    then, states = json.loads(saved.with_suffix(".json").read_text()), inputs(0)[:2]
    run = TwinRun(then["schedule"], init=1, seed=9)
    run.tracker.load(saved)
    assert (run.tracker.phase, len(run.tracker.history)) == ("growth", 4)
    torch.testing.assert_close(run.tracker.twin.net(states), torch.tensor(then["twin_outputs"]))
    run.clock = 8
    verdicts = run.play([10] * 13, then["leads"])
    assert [verdict.kind for verdict in verdicts] == ["rollback", "keep"]
    assert list(map(str, run.tracker.decisions)) == then["decisions"]
    torch.testing.assert_close(run.net(states), torch.tensor(then["outputs"]))
    torch.testing.assert_close(run.target(states), torch.tensor(then["target_outputs"]))


def test_a_try_that_added_nothing_is_not_kept_as_undecided():
    class Later(growrl.Step):
        growth = True

        def apply(self, net, context):
            raise growrl.errors.NotYetError("not yet")

    run = TwinRun({**GROW, "plan": [Later()], "verdict": "lenient"})
    (verdict,) = run.play(range(10, 100, 10), [0] * 9)
    assert verdict.kind == "rollback" and "nothing was added" in verdict.reason
