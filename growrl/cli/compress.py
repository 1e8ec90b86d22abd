"""Shrink a trained policy to a parameter budget, with no more reinforcement learning.

Students of several shapes learn to choose as the policy does. The best on validation episodes is
written, and only it and the original play the test episodes.
"""

import argparse

from growrl.cli.parsing import Parser, add_output, add_settings, given_settings
from growrl.cli.tables import print_table
from growrl.compression.settings import CompressionSettings
from growrl.files import as_path
from growrl.runs.wording import format_return


def configure(parser: Parser) -> None:
    parser.add_argument("policy", type=as_path, help="a run folder, or a policy file")
    add_output(parser, "the file to write: NAME.safetensors")
    add_settings(parser, CompressionSettings)


def run(arguments: argparse.Namespace) -> None:
    from growrl.compression.search import compress

    given = given_settings(arguments)
    result = compress(arguments.policy, out=arguments.out, overwrite=arguments.overwrite, **given)
    tests = [result.teacher_test, result.student_test]
    rows = [
        [
            candidate.name,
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
        f"for validation.\nWrote {result.students[0].name} to {arguments.out}"
    )
