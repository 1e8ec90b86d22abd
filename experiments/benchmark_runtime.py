"""Time to pick one action: the numpy runtime against eager torch, on one thread.

Run: python experiments/benchmark_runtime.py
"""

import os

for variable in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"):
    os.environ[variable] = "1"

import statistics  # noqa: E402
import tempfile  # noqa: E402
import time  # noqa: E402
from pathlib import Path  # noqa: E402

import numpy as np  # noqa: E402
import torch  # noqa: E402

import growrl  # noqa: E402
from growrl.agents.factory import build_network  # noqa: E402

SHAPE, ACTIONS = (10, 10, 4), 6
NETWORKS = [("conv:4x32", 0), ("conv:4x32", 3), ("conv:15-3x24", 0), ("conv:16x128", 0)]
ROUNDS = 41


def microseconds(act, observations):
    start = time.process_time()
    for observation in observations:
        act(observation)
    return (time.process_time() - start) / len(observations) * 1e6


def measure(name, dendrites, observations, path):
    net = growrl.wrap(build_network(name, SHAPE, ACTIONS, seed=0), observations[0][None]).eval()
    for seed in range(dendrites):
        growrl.add_dendrites(net, "conv", seed=seed)
    growrl.export(net, path)
    policy = growrl.runtime.load_policy(path)

    def eager(observation):
        return int(net(torch.from_numpy(observation[None])).argmax())

    # Entered once, so that torch is not charged for it on every action.
    with torch.inference_mode():
        assert list(map(eager, observations)) == list(map(policy.act, observations))
        pairs = [
            (microseconds(eager, observations), microseconds(policy.act, observations))
            for _ in range(ROUNDS)
        ]
    slow, fast = map(statistics.median, zip(*pairs, strict=True))
    return slow, fast, statistics.median(a / b for a, b in pairs)


def main():
    observations = list(np.random.default_rng(0).random((200, *SHAPE)) < 0.08)
    print("| network | eager torch (us) | runtime (us) | times as fast |")
    print("| --- | --- | --- | --- |")
    with tempfile.TemporaryDirectory() as folder:
        for name, dendrites in NETWORKS:
            path = Path(folder) / "policy.safetensors"
            slow, fast, ratio = measure(name, dendrites, observations, path)
            label = f"{name}, {dendrites} dendrites on the convolution" if dendrites else name
            print(f"| {label} | {slow:.0f} | {fast:.0f} | {ratio:.1f} |")


if __name__ == "__main__":
    main()
