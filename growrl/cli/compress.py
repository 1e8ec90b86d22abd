"""Shrink a trained policy to a parameter budget, with no more reinforcement learning.

Students of several shapes learn to choose as the policy does. The best on validation episodes is
written, and only it and the original play the test episodes.
"""

import argparse
from typing import TYPE_CHECKING

from growrl.cli.display import format_return
from growrl.cli.output import add_output, check_output
from growrl.cli.parsing import Parser, add_settings, given_settings, user_path
from growrl.cli.tables import print_table
from growrl.runs.compression_settings import CompressionSettings
from growrl.runs.folder import policy_path

if TYPE_CHECKING:
    from growrl.runs.compression import Candidate


def configure(parser: Parser) -> None:
    parser.add_argument("policy", type=user_path, help="a run folder, or a policy file")
    add_output(parser, "the file to write: NAME.safetensors")
    add_settings(parser, CompressionSettings)


def run(arguments: argparse.Namespace) -> None:
    settings = CompressionSettings(**given_settings(arguments))
    check_output(arguments, (".safetensors",))
    source = policy_path(arguments.policy)
    from growrl.runs.compression import compress

    result = compress(source, settings, arguments.out, _report)
    tests = [result.teacher_test.result, result.student_test.result]
    rows = [
        [
            _name(candidate),
            f"{candidate.size.parameters:,}",
            f"{candidate.size.parameters / result.teacher.size.parameters:.1%}",
            f"{candidate.size.macs:,}",
            format_return(candidate.validation.mean, candidate.validation.sem),
            format_return(tests[at].mean, tests[at].sem) if at < len(tests) else "",
        ]
        for at, candidate in enumerate([result.teacher, *result.students])
    ]
    print()
    print_table(["network", "parameters", "share", "multiply-adds", "validation", "test"], rows)
    print(
        f"\nReturns are means and standard errors; the test has {len(tests[0].returns)} episodes.\n"
        f"Played {result.teaching_frames:,} frames for teaching and {result.validation_frames:,} "
        f"for validation.\nWrote {_name(result.students[0])} to {arguments.out}"
    )


def _name(candidate: "Candidate") -> str:
    return str(candidate.shape or "teacher")


def _report(candidate: "Candidate") -> None:
    stage = f", refinement {candidate.round}" if candidate.round else ""
    score = format_return(candidate.validation.mean, candidate.validation.sem)
    print(f"{_name(candidate)}{stage}: validation return {score}", flush=True)
