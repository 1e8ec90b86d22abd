"""Distil a student that needs at most a tenth of its teacher's multiply-adds.

Run: python experiments/distill_narrow.py TEACHER OUT.safetensors

The student is the teacher's plain convolutional shape, narrower. Of three such shapes, the best on
validation episodes is written, and only it plays the test episodes.
"""

import random
import sys
from functools import partial
from pathlib import Path

import numpy as np
import torch

import growrl
from growrl.agents.environments import dimensions
from growrl.agents.episodes import EpisodeStream, gather
from growrl.agents.evaluation import evaluate
from growrl.agents.fused import compile_distillation, greedy_actor
from growrl.agents.seeds import EpisodeSeeds
from growrl.agents.shapes import widest
from growrl.compression.sources import read_teacher
from growrl.compression.students import Shape, build_student
from growrl.runs.results import export_and_test

CHANNELS = (3, 4, 5)
FRAMES, OWN_FRAMES, STEPS = 100_000, 30_000, 20_000


def student(example, actions, channels, units):
    return build_student(Shape(f"conv:{channels}x{units}"), example, actions, seed=0)


def main(source, out):
    torch.set_num_threads(1)
    teacher = read_teacher(source, None)
    env, budget = teacher.protocol.make_environment(), growrl.size(teacher.net).macs // 10
    shape, dtype, actions = dimensions(env)
    example = torch.tensor(env.reset(seed=0)[0][None])
    stream, dice = EpisodeStream(env, EpisodeSeeds(0, "training")), random.Random(0)
    taught, scores = gather(teacher.act, stream, actions, FRAMES, dice), {}
    for channels in CHANNELS:
        build = partial(student, example, actions, channels)
        net, states = build(widest(lambda n, b=build: growrl.size(b(n)).macs, budget)), taught
        for rate in (1.6e-2, 8e-3):
            compile_distillation(net)
            settings = {"learning_rate": rate, "temperature": 0.1, "value_weight": 0.01}
            growrl.distill(net, teacher.net, states, steps=STEPS, seed=0, **settings)
            act = greedy_actor(net, shape, dtype)
            states = np.concatenate([states, gather(act, stream, actions, OWN_FRAMES, dice)])
        scores[net] = evaluate(act, env, EpisodeSeeds(0, "validation"), 100).mean
        print(f"{channels} channels, {growrl.size(net)}: validation return {scores[net]:.2f}")
    test = export_and_test(max(scores, key=scores.get), out, teacher.info, env, teacher.protocol)
    print(f"Test return {test.mean:.2f} +/- {test.sem:.2f}")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:])) if len(sys.argv) == 3 else sys.exit(__doc__)
