"""Time to pick one action as C, on one thread and on observations that each policy really meets.

Run: python -m experiments.speed.one_action [POLICY...] [--flags=-O2]

Each policy (by default the 5% ones in checkpoints/) is timed in onnxruntime and as C. Times are
processor time, the medians of interleaved rounds.

onnxruntime is called from Python, with ready-made inputs and without the choice of the action. So
that Python's share can be judged, "empty" is the same call of a model that only copies a number.
"""

import argparse
import statistics
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
from onnx import TensorProto, helper

from growrl.agents.names import GAMES
from growrl.evaluation.timing import played_observations, seconds_each
from growrl.format.policy import read_policy
from growrl.policies.c.compiled import NO_COMPILER, compile_header
from growrl.policies.c.header import c_header
from growrl.policies.onnx_file import onnx_bytes
from growrl.runs.folder import policy_path

CHECKPOINTS = Path(__file__).parents[2] / "checkpoints"
OBSERVATIONS, ROUNDS = 4000, 11


def in_onnxruntime(model, observations):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    feeds = [{"observation": observation[None]} for observation in observations]
    return partial(seconds_each, partial(session.run, [session.get_outputs()[0].name]), feeds)


def empty_model():
    names = ["observation", "q_values"]
    ends = [[helper.make_tensor_value_info(name, TensorProto.FLOAT, [1])] for name in names]
    graph = helper.make_graph([helper.make_node("Identity", names[:1], names[1:])], "copy", *ends)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 19)], ir_version=9)
    return model.SerializeToString()


def in_c(policy, observations, flags, dtype="float32"):
    compiled = compile_header(c_header(replace(policy, dtype=dtype), "policy"), flags)
    if compiled is None:
        raise SystemExit(f"Cannot time C: {NO_COMPILER}.")
    return partial(compiled.seconds_per_action, [observations])


def microseconds(*timers):
    rounds = [[timer() for timer in timers] for _ in range(ROUNDS)]
    return [1e6 * statistics.median(times) for times in zip(*rounds, strict=True)]


def load(source):
    path = policy_path(source)
    policy = read_policy(path)
    return policy, played_observations(policy, path, OBSERVATIONS)


def main(arguments):
    flags = arguments.flags.split()
    print("| policy | onnxruntime (us) | empty (us) | C (us) | times as fast | C int8 (us) |")
    print("| --- " * 6 + "|")
    for path in arguments.policies or [CHECKPOINTS / f"{game}.safetensors" for game in GAMES]:
        policy, observations = load(path)
        onnx, empty, c, int8 = microseconds(
            in_onnxruntime(onnx_bytes(replace(policy, dtype="float32")), observations),
            in_onnxruntime(empty_model(), np.zeros(OBSERVATIONS, np.float32)),
            in_c(policy, observations, flags),
            in_c(policy, observations, flags, "int8"),
        )
        print(f"| {path.stem} | {onnx:.1f} | {empty:.1f} | {c:.2f} | {onnx / c:.1f} | {int8:.2f} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("policies", nargs="*", type=Path)
    parser.add_argument("--flags", default="-O2", help="for the C compiler")
    main(parser.parse_args())
