import numpy as np
import pytest

from growrl.agents.replay import Replay, replay_bytes
from growrl.errors import GrowrlError


def numbered(capacity, episodes):
    """A replay whose observations count up. An episode is (rewards, whether it is terminal)."""
    replay, number = Replay(capacity, (1,), np.float32, seed=0), 0
    for rewards, terminal in episodes:
        replay.begin(np.array([number], np.float32))
        for step, reward in enumerate(rewards, 1):
            number += 1
            ends = terminal and step == len(rewards)
            replay.add(number % 3, reward, np.array([number], np.float32), ends)
        number += 1
    return replay


def transitions(replay, n_step):
    """{start: (return, discount, the observation bootstrapped from)} over many draws."""
    batch = replay.sample(2000, n_step, gamma=0.5)
    columns = batch.inputs[:, 0], batch.returns, batch.discounts, batch.next_inputs[:, 0]
    assert (batch.actions == (batch.inputs[:, 0] + 1) % 3).all()
    rows = zip(*(column.tolist() for column in columns), strict=True)
    return {start: (total, gamma, end if gamma else None) for start, total, gamma, end in rows}


def test_n_step_returns_stop_at_endings_and_bootstrap_through_truncation():
    replay = numbered(100, [([1, 2, 4], True), ([8, 16], False), ([32], False)])
    assert transitions(replay, n_step=2) == {
        0: (1 + 1, 0.25, 2),
        1: (2 + 2, 0, None),
        2: (4, 0, None),
        4: (8 + 8, 0.25, 6),
        5: (16, 0.5, 6),
        7: (32, 0.5, 8),
    }


def test_a_full_ring_holds_the_newest_transitions():
    assert transitions(numbered(3, [([1] * 10, False)]), n_step=3) == {
        7: (1.75, 0.125, 10),
        8: (1.5, 0.25, 10),
        9: (1, 0.5, 10),
    }


@pytest.mark.parametrize("terminal", [True, False])
def test_capacity_one_is_the_latest_transition(terminal):
    replay = numbered(1, [([1, 1], terminal), ([5], terminal)])
    assert transitions(replay, 1) == {3: (5, 0, None) if terminal else (5, 0.5, 4)}


def test_draws_are_uniform_and_differ_from_batch_to_batch():
    replay = numbered(50, [([0] * 80, False)])
    first, second = (replay.sample(50_000).inputs[:, 0].numpy().astype(int) for _ in range(2))
    counts = np.bincount(first)[30:]
    assert len(counts) == 50 and np.abs(counts - 1000).max() < 130  # four standard deviations
    assert (first == second).mean() < 0.03


def test_boolean_observations_come_back_whole():
    frames = np.random.default_rng(0).random((6, 10, 10, 7)) < 0.2
    replay = Replay(10, (10, 10, 7), bool, seed=0)
    replay.begin(frames[0])
    for frame in frames[1:]:
        replay.add(0, 0.0, frame, False)
    np.testing.assert_array_equal(replay.observations(np.arange(6)), frames)


def test_100_000_transitions_of_the_largest_game_take_under_20_mb():
    replay = Replay(100_000, (10, 10, 10), bool, seed=0)
    held = sum(value.nbytes for value in vars(replay).values() if isinstance(value, np.ndarray))
    assert held == replay_bytes(100_000, (10, 10, 10), bool) <= 20_000_000


def test_an_empty_replay_refuses_to_sample():
    with pytest.raises(GrowrlError, match="no transition"):
        numbered(10, [([], False)]).sample(1)
