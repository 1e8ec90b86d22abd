"""A plain DQN on CartPole, with the tracker added. The lines marked `growrl` are all it takes.

python examples/own_loop.py [--frames 30000] [--seed 0] [--out policy.safetensors]
"""

import argparse
import copy
import random
from collections import deque
from typing import NamedTuple

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor, nn

import growrl

LEARNING_STARTS, VALIDATE_EVERY, COPY_TARGET_EVERY, GAMMA = 500, 500, 100, 0.99


class Batch(NamedTuple):
    inputs: Tensor  # The tracker finds the network's input under this name.
    actions: Tensor
    rewards: Tensor
    next_inputs: Tensor
    terminal: Tensor


def sample(replay: deque[tuple[object, ...]], size: int) -> Batch:
    columns = zip(*random.choices(replay, k=size), strict=True)
    return Batch(*(torch.as_tensor(np.array(column), dtype=torch.float32) for column in columns))


@torch.no_grad()
def greedy(net: nn.Module, observation: np.ndarray) -> int:
    return int(net(torch.as_tensor(observation)[None]).argmax())


def play(net: nn.Module, seeds: range) -> list[float]:
    """The return of one greedy episode for each seed."""
    env, returns = gym.make("CartPole-v1"), []
    for seed in seeds:
        observation, _ = env.reset(seed=seed)
        total, over = 0.0, False
        while not over:
            observation, reward, terminal, cut, _ = env.step(greedy(net, observation))
            total, over = total + float(reward), terminal or cut
        returns.append(total)
    return returns


def td_loss(net: nn.Module, target: nn.Module, batch: Batch) -> Tensor:
    with torch.no_grad():
        future = (1 - batch.terminal) * target(batch.next_inputs).amax(1)
    chosen = net(batch.inputs).gather(1, batch.actions.long()[:, None])[:, 0]
    return nn.functional.smooth_l1_loss(chosen, batch.rewards + GAMMA * future)


def train(frames: int, seed: int) -> nn.Module:
    random.seed(seed)
    torch.manual_seed(seed)
    env, replay = gym.make("CartPole-v1"), deque(maxlen=20_000)
    net = nn.Sequential(nn.Linear(4, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 2))
    growrl.wrap(net, torch.zeros(1, 4))  # growrl
    target = copy.deepcopy(net)

    tracker = growrl.Tracker(  # growrl
        net,
        growrl.Schedule(
            plan=["dendrites", "prune", "distill"],
            target_parameters=1_000,
            budget=frames // VALIDATE_EVERY,
            distill_steps=500,
            distill_states=5_000,
        ),
        optimizer=lambda params: torch.optim.Adam(params, lr=1e-3),
        followers=[target],
        batches=lambda: sample(replay, 256),
        loss=lambda net, batch: td_loss(net, target, batch),
    )

    observation, _ = env.reset(seed=seed)
    for frame in range(1, frames + 1):
        explore = random.random() < max(0.05, 1 - 5 * frame / frames)
        action = random.randrange(2) if explore else greedy(net, observation)
        following, reward, terminal, cut, _ = env.step(action)
        replay.append((observation, action, reward, following, terminal))
        observation = env.reset()[0] if terminal or cut else following

        if frame >= LEARNING_STARTS and frame % 2 == 0:
            tracker.optimizer.zero_grad()
            td_loss(net, target, sample(replay, 64)).backward()
            tracker.optimizer.step()
        if frame % COPY_TARGET_EVERY == 0:
            target.load_state_dict(net.state_dict())
        if frame % VALIDATE_EVERY == 0:
            event = tracker.add_validation_score(play(net, range(frame, frame + 5)))  # growrl
            for decision in event.decisions:
                print(decision)
    return tracker.best_network()  # growrl


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--frames", type=int, default=30_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", default="policy.safetensors")
    options = parser.parse_args(arguments)
    best = train(options.frames, options.seed)
    growrl.export(best, options.out)  # growrl
    returns = play(best, range(10**9, 10**9 + 20))
    print(
        f"{options.out}: {growrl.size(best).parameters:,} parameters, test return "
        f"{np.mean(returns):.0f} ± {np.std(returns, ddof=1) / len(returns) ** 0.5:.0f}"
    )


if __name__ == "__main__":
    main()
