"""Write a policy at another precision, or as ONNX, and score the new file beside the original.

Both files play the same test episodes. The new file records its own return.
"""

import argparse
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from growrl.cli.display import format_return
from growrl.cli.output import add_output, check_output
from growrl.cli.parsing import Parser, user_path
from growrl.cli.tables import print_table
from growrl.files import write_atomically
from growrl.format.encoding import read_precision
from growrl.format.policy import PolicyFile, policy_bytes, read_policy
from growrl.runs.folder import policy_path
from growrl.runs.scoring import Score, open_environment, score_actions, score_policy
from growrl.runtime import load_policy

_TEST_FLAGS = {
    "env": "a MinAtar game or a Gymnasium id (default: the one that the policy names)",
    "episodes": "test episodes (default: as many as the policy's own test had, else 100)",
    "seed": "play the test episodes of the run with this seed (default: the policy's own)",
}


def configure(parser: Parser) -> None:
    parser.add_argument("policy", type=user_path, help="a run folder, or a policy file")
    add_output(parser, "the file to write: NAME.safetensors or NAME.onnx")
    parser.add_argument(
        "--dtype",
        metavar="{float32,float16,int8}",
        default="float32",
        help="the precision of the stored weights [float32]",
    )
    for name, text in _TEST_FLAGS.items():
        parser.add_argument(f"--{name}", default=argparse.SUPPRESS, help=text)


def run(arguments: argparse.Namespace) -> None:
    dtype, out = read_precision(arguments.dtype), arguments.out
    is_onnx = check_output(arguments, (".safetensors", ".onnx")) == ".onnx"
    source = policy_path(arguments.policy)
    original, source_bytes = read_policy(source), source.stat().st_size
    given = {name: getattr(arguments, name) for name in _TEST_FLAGS if name in arguments}
    new = replace(original, dtype=dtype, info=_without_return(original.info))
    data = _encode(new, is_onnx)

    obstacle = _obstacle(original, given)
    # The original is scored first, so that a mistake in the test shows before anything is written.
    before = None if obstacle else score_policy(source, **given)
    write_atomically(out, data)
    after = None
    if before is not None:
        after = _score_onnx(out, source, before) if is_onnx else score_policy(out, **given)
        write_atomically(out, _encode(replace(new, info=new.info | after.as_info()), is_onnx))

    print(f"Wrote {out}")
    print_table(
        ["", "original", "new"],
        [
            ["dtype", original.dtype, f"ONNX {dtype}" if is_onnx else dtype],
            ["parameters", f"{original.parameters:,}", f"{new.parameters:,}"],
            ["multiply-adds", f"{original.macs:,}", f"{new.macs:,}"],
            ["bytes", f"{source_bytes:,}", f"{out.stat().st_size:,}"],
            ["test return", _format_score(before), _format_score(after)],
        ],
    )
    if before is None:
        print(f"Not scored: {obstacle}.")
    else:
        protocol = before.protocol
        print(
            f"Returns are the mean and standard error over {protocol.episodes} episodes of "
            f"{protocol.env}, test seed {protocol.seed}."
        )


def _encode(policy: PolicyFile, is_onnx: bool) -> bytes:
    if not is_onnx:
        return policy_bytes(policy)
    from growrl.policies.onnx_file import onnx_bytes

    return onnx_bytes(policy)


def _without_return(info: dict[str, Any]) -> dict[str, Any]:
    """The same test, without the result that other weights got in it."""
    if not isinstance(info.get("test"), dict):
        return info
    test = {key: value for key, value in info["test"].items() if not key.startswith("return")}
    return info | {"test": test}


def _obstacle(policy: PolicyFile, given: dict[str, Any]) -> str | None:
    if policy.graph is None:
        return f"the policy runs only with its network's class, because {policy.no_graph}"
    if "env" not in policy.info | given:
        return "the policy names no environment. Give one, as in --env breakout"
    return None


def _score_onnx(path: Path, source: Path, original: Score) -> Score:
    from growrl.policies.onnx_file import open_session

    session = open_session(path.read_bytes())
    with closing(open_environment(load_policy(source), source, original.protocol)) as env:
        return score_actions(lambda x: int(session([x[None]])[0].argmax()), env, original.protocol)


def _format_score(score: Score | None) -> str:
    return "-" if score is None else format_return(score.result.mean, score.result.sem)
