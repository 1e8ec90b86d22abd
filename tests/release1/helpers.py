"""What the tests of release 1 share. They import nothing of growrl's that its docs do not name."""

import copy
import io
import json
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import torch
from torch import nn

import growrl
from growrl.cli import main

FIXTURES = Path(__file__).parents[1] / "fixtures"
RECORDED = FIXTURES / "release-1"


class Net(nn.Module):
    def __init__(self, channels=6, units=12):
        super().__init__()
        self.conv = nn.Conv2d(2, channels, 3)
        self.fc = nn.Linear(channels * 4, units)
        self.head = nn.Linear(units, 3)

    def forward(self, x):
        return self.head(torch.relu(self.fc(torch.relu(self.conv(x)).flatten(1))))


def states(seed=0):
    return torch.from_numpy(np.random.default_rng(seed).uniform(-2, 2, (32, 2, 4, 4))).float()


def loss(net, x):
    return (net(x) - x.flatten(1)[:, :3].sin()).square().mean()


def wrapped():
    torch.manual_seed(0)
    return growrl.wrap(Net(), states()[:1])


def student(name):
    with torch.random.fork_rng():
        torch.manual_seed(1)
        return Net(*map(int, name.split("x")))


class Loop:
    """A hand-written training loop, whose batches depend only on the validation."""

    def __init__(self, schedule, validation=0, **given):
        self.net, self.validation = wrapped(), validation
        self.target = copy.deepcopy(self.net)
        usual = {
            "optimizer": lambda parameters: torch.optim.Adam(parameters, 0.01, eps=1e-3),
            "scheduler": lambda optimizer: torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9),
            "followers": [self.target],
            "batches": lambda: states(self.validation),
            "loss": loss,
            "student": student,
            "seed": 0,
        }
        self.tracker = growrl.Tracker(self.net, growrl.Schedule(**schedule), **usual | given)

    def validate(self, score, **options):
        self.validation += 1
        self.tracker.optimizer.zero_grad()
        loss(self.net, states(self.validation)).backward()
        self.tracker.optimizer.step()
        return self.tracker.add_validation_score(score, **options)


class Ended(NamedTuple):
    status: int
    text: str


def command(*words):
    """Run `growrl WORDS`."""
    text = io.StringIO()
    with redirect_stdout(text), redirect_stderr(text):
        try:
            status = main([str(word) for word in words])
        except SystemExit as stop:
            status = stop.code
    return Ended(status, text.getvalue())


def succeed(*words):
    """The output of `growrl WORDS`, which must end with status 0."""
    status, text = command(*words)
    assert status == 0, text
    return text


def read_json(path):
    return json.loads(path.read_text(encoding="utf-8"))


def recorded(name):
    return read_json(RECORDED / f"{name}.json")


def assert_holds(found, expected, where="result"):
    """`found` has all that `expected` has. Floats may differ as two processors' do."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert key in found, f"{where} lacks {key!r}"
            assert_holds(found[key], value, f"{where}.{key}")
    elif isinstance(expected, list):
        assert len(found) == len(expected), f"{where}: {found} is not {expected}"
        for index, value in enumerate(expected):
            assert_holds(found[index], value, f"{where}[{index}]")
    elif isinstance(expected, float):
        assert found == pytest.approx(expected, rel=1e-3, abs=1e-5), where
    else:
        assert found == expected, f"{where}: {found!r} is not {expected!r}"
