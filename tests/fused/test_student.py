"""Compiled distillation against the same steps in plain PyTorch."""

from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.nn import functional

from growrl.agents.fused import FusedStudent, Lesson
from growrl.errors import GrowrlError
from tests.fused.helpers import Case, assert_alike, network, observations, state_of

ADAMW = partial(torch.optim.AdamW, eps=1e-5, weight_decay=0.1)
STUDENT = Case("conv:10-2x16", (6, 6, 4), dendrites={"conv": ["softsign"]}, masked=("hidden",))
NUMBERS = Case("mlp:17", (5,), np.float32, actions=19, density=0.9)


def student_for(case, batch_size=128):
    net = network(case)
    return FusedStudent(net, ADAMW(net.parameters()), case.shape, case.dtype, batch_size=batch_size)


@pytest.mark.parametrize(
    ("case", "temperature", "with_levels"),
    [(STUDENT, 0.02, False), (NUMBERS, 0.5, True)],
)
def test_steps_match_torch(case, temperature, with_levels):
    random, states = np.random.default_rng(0), observations(case, 300)
    values = random.normal(size=(300, case.actions)).astype(np.float32)
    levels = random.normal(size=300).astype(np.float32) if with_levels else None
    rows, rates = random.integers(300, size=(100, 128)), np.linspace(3e-3, 1e-4, 100)
    student = student_for(case)
    losses = student.train(
        Lesson(states, values, temperature=temperature, levels=levels), rows, rates
    )

    net, expected = network(case), []
    optimizer = ADAMW(net.parameters())
    for batch, rate in zip(rows, rates, strict=True):
        outputs, targets = net(torch.as_tensor(states[batch])), torch.as_tensor(values[batch])
        loss = functional.cross_entropy(outputs, torch.softmax(targets / temperature, 1))
        if with_levels:
            loss = loss + 0.1 * functional.mse_loss(outputs.mean(1), torch.as_tensor(levels[batch]))
        optimizer.param_groups[0]["lr"] = rate
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        expected.append(loss.item())

    np.testing.assert_allclose(losses, expected, 1e-5)
    reference = SimpleNamespace(net=net, optimizer=optimizer, store=lambda: None)
    assert_alike(state_of(student), state_of(reference), 2e-4)
    outputs = net(torch.as_tensor(states)).detach().numpy()
    np.testing.assert_allclose(student.outputs(states), outputs, atol=1e-4)
    assert [student.act(state) for state in states[:9]] == outputs[:9].argmax(1).tolist()


def test_a_states_outputs_do_not_depend_on_its_batch():
    states = observations(STUDENT, 70)
    together, alone = (student_for(STUDENT, size).outputs(states) for size in (128, 1))
    np.testing.assert_array_equal(together, alone)


def test_what_would_read_out_of_bounds_is_refused():
    student, states = student_for(STUDENT, 2), observations(STUDENT, 5)
    lesson = Lesson(states, np.zeros((5, 6)), temperature=1)
    other = observations(replace(STUDENT, shape=(5, 5, 4)), 5)
    for message, call in {
        "between 0 and 4": lambda: student.train(lesson, [[0, 5]], [0.1]),
        "rows must lie": lambda: student.train(lesson, [[-1, 0]], [0.1]),
        r"shape \(2, 2\)": lambda: student.train(lesson, [[0, 1]], [0.1, 0.1]),
        "3 actions": lambda: student.train(
            Lesson(states, np.zeros((5, 3)), temperature=1), [[0, 1]], [0.1]
        ),
        "takes bool states": lambda: student.outputs(other),
        "values must": lambda: Lesson(states, np.zeros((4, 6)), temperature=1),
        "levels must": lambda: Lesson(states, np.zeros((5, 6)), temperature=1, levels=[0]),
        "above 0": lambda: Lesson(states, np.zeros((5, 6)), temperature=0),
    }.items():
        with pytest.raises(GrowrlError, match=message):
            call()
