"""Seeded uses of each operation and step, and the plain data by which their results compare."""

import copy
import json
import re
from functools import partial

import torch

import growrl
from tests.release1.helpers import Loop, loss, states, student, succeed, wrapped

DATA = {"batches": [states(1), states(2)], "loss": loss}
STATES = ("done", "to do")
TEACHING = {"steps": 3, "batch_size": 8, "learning_rate": 0.01, "temperature": 0.1, "states": 64}


def _prune_dendrites(net):
    for seed in (1, 2):
        growrl.add_dendrites(net, layers=["conv", "fc"], seed=seed)
    optimizer = torch.optim.SGD(net.parameters(), 0.5)
    loss(net, states(1)).backward()
    optimizer.step()
    return growrl.prune(net, ratio=0.5, what="dendrites")


def _rewire(net):
    growrl.sparsify(net, 0.5)
    return growrl.rewire(net, batch=states(1), loss=loss, fraction=0.2, layers=["fc"], seed=1)


def _distill(net):
    options = TEACHING | {"value_weight": 0, "student": student("2x4"), "seed": 1}
    return growrl.distill(net, teacher=copy.deepcopy(net), batches=states(1), **options)


OPERATIONS = {
    "dendrites": partial(growrl.add_dendrites, seed=1),
    "dendrites under a limit": partial(
        growrl.add_dendrites, activation="softsign", max_dendrites=1, max_parameters=650, seed=1
    ),
    "dendrites where they pay": partial(growrl.add_dendrites, **DATA, candidates=2, seed=1),
    "widen": partial(growrl.widen, layer="conv", units=2, seed=1),
    "widen where it pays": partial(growrl.widen, **DATA, candidates=2, max_parameters=560, seed=1),
    "prune by magnitude": partial(growrl.prune, ratio=0.5),
    "prune by activation": partial(growrl.prune, ratio=0.5, criterion="activation", **DATA),
    "prune by taylor": partial(growrl.prune, ratio=0.5, criterion="taylor", **DATA, seed=1),
    "prune one layer": partial(growrl.prune, ratio=0.25, layers="fc"),
    "prune to a target": partial(growrl.prune, target_parameters=200),
    "prune towards a target": partial(growrl.prune, ratio=0.2, target_parameters=200),
    "prune dendrites": _prune_dendrites,
    "sparsify": partial(growrl.sparsify, sparsity=0.8),
    "sparsify evenly": partial(
        growrl.sparsify, target_parameters=200, spread="uniform", layers=["conv", "fc"]
    ),
    "rewire": _rewire,
    "recycle": partial(growrl.recycle, batch=states(1), threshold=0.5, layers=["fc"], seed=1),
    "distill": _distill,
}

FIXED = {"trigger": "fixed", "every": 2, "window": 2, "distill_steps": 3, "distill_states": 64}
RISING, FLAT = list(range(10, 26)), [10] * 16
FALLING = [10, 10, 4, 4, 10, 10, 10, 10, 10, 10]

# A schedule, and the mean score of each validation.
PLANS = {
    "dendrites kept": (FIXED | {"plan": ["dendrites"], "repeats": 2}, RISING[:11]),
    "dendrites undone": (FIXED | {"plan": ["dendrites"], "placement": "all"}, FLAT[:12]),
    "widen": (FIXED | {"plan": [{"step": "widen", "units": 2, "layers": "fc"}]}, RISING[:7]),
    "prune undone, then half as deep": (FIXED | {"plan": ["prune"]}, FALLING),
    "prune by taylor in stages": (
        FIXED | {"plan": [{"step": "prune", "criterion": "taylor", "stages": 3}]},
        FLAT[:8],
    ),
    "grow, then prune the dendrites": (
        FIXED | {"plan": ["dendrites", {"step": "prune", "prune_what": "dendrites"}]},
        RISING[:9],
    ),
    "sparsify and rewire": (
        FIXED | {"plan": ["sparsify", "rewire"], "sparsity": 0.6, "stages": 2, "stage_every": 2},
        FLAT[:12],
    ),
    "recycle, after a step with nothing to do": (
        FIXED | {"plan": ["rewire", "recycle"], "dormant_threshold": 0.5, "lr_restart": None},
        FLAT[:5],
    ),
    "plateaus": (
        {"plan": ["dendrites", "prune"], "patience": 2, "warmup": 1, "window": 2, "tries": 1},
        [1, 4, 8, 10, 10, 10, 10, 12, 12, 12, 12, 13, 13, 13, 13, 13, 13, 13, 13, 13, 13, 13],
    ),
    "a budget and a target": (
        {"plan": ["dendrites"], "budget": 16, "target_parameters": 300, "cap_phases": True},
        RISING,
    ),
    "a lower score is better": (
        FIXED | {"plan": ["widen"], "mode": "min", "growth_patience": 0, "first": 3, "tries": 1},
        RISING[6::-1],
    ),
    "a cut that is distilled": (FIXED | {"plan": ["prune", "distill"]}, FLAT[:5]),
    "a student": (
        FIXED | {"plan": [{"step": "distill", "network": "2x4"}], "target_parameters": 100},
        FALLING[:5],
    ),
}

# The tracker files: the schedule, the scores, and the validation after which each was saved.
HALF_FINISHED = {
    "growth-phase": (FIXED | {"plan": ["dendrites", "prune"], "tries": 1}, FLAT[:11], 3),
    "between-stages": (
        FIXED
        | {"plan": [{"step": "prune", "stages": 4, "tries": 1}, "sparsify", "distill"]}
        | {"stages": 2, "target_parameters": 150},
        [10, 10, 10, 4, 4, 4, 4, 10, 10, 10, 10, 10],
        3,
    ),
}


def _describe(net, weights):
    """Distillation is free to find other weights, so `weights` is false after it."""
    tensors = net.state_dict()
    found = {
        "size": [growrl.size(net).parameters, growrl.size(net).macs],
        "shapes": " ".join(f"{name}{list(tensors[name].shape)}" for name in sorted(tensors)),
    }
    if weights:
        found["weights"] = sum(float(tensor.float().abs().sum()) for tensor in tensors.values())
        found["outputs"] = net(states()[:1])[0].tolist()
    return found


def operate(name):
    net = wrapped()
    change = OPERATIONS[name](net)
    details = json.loads(json.dumps(dict(change.details)))
    return _describe(net, weights=name != "distill") | {
        "layers": list(change.layers),
        "parameters": [change.parameters_before, change.parameters_after],
        "details": {} if name == "distill" else details,
    }


def play(loop, means):
    for mean in means:
        loop.validate([mean - 0.1, mean, mean + 0.1])


def outcome(loop):
    tracker = loop.tracker
    weights = all(step.step != "distill" for step in tracker.schedule.plan)
    return {
        "decisions": [
            f"{d.validation}: {d.kind} {d.step}, {d.phase}, {d.parameters}"
            for d in tracker.decisions
        ],
        "learning_rate": tracker.optimizer.param_groups[0]["lr"],
        "best": [tracker.best.validation, float(tracker.best.score), tracker.best.parameters],
        "network": _describe(loop.net, weights),
        "follower": _describe(loop.target, weights),
    }


def follow(schedule, means):
    loop = Loop(schedule)
    play(loop, means)
    return outcome(loop)


def dry_run(study, out):
    """For "done" and "to do", the keys of the runs that a dry run of `study` lists so."""
    text = succeed("sweep", study, "--out", out, "--dry-run")
    key = r"\S+-seed\d+-[0-9a-f]{12}(?!-)"
    return {state: sorted(set(re.findall(f"{state} +({key})", text))) for state in STATES}
