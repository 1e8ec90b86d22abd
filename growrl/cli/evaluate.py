"""Score a policy on test episodes.

With no options this repeats the test of the run that exported it, and gives the same return.
"""

import argparse

from growrl.cli.display import format_episodes, format_return
from growrl.cli.parsing import Parser, add_settings, given_settings, user_path
from growrl.runs.folder import policy_path
from growrl.runs.scoring import Protocol, score_policy


def configure(parser: Parser) -> None:
    parser.add_argument("policy", type=user_path, help="a policy file, or a run folder")
    add_settings(parser, Protocol)


def run(arguments: argparse.Namespace) -> None:
    score = score_policy(policy_path(arguments.policy), **given_settings(arguments))
    protocol, result = score.protocol, score.result
    manner = f"epsilon {protocol.epsilon:g}" if protocol.epsilon else "greedy"
    spread = f" (mean and standard error; from {min(result.returns):g} to {max(result.returns):g})"
    print(
        f"Test return  {format_return(result.mean, result.sem)}"
        f"{'' if result.sem is None else spread}\n"
        f"Protocol     {protocol.env}, {format_episodes(protocol.episodes)} of test seed "
        f"{protocol.seed}, {manner}, {result.frames:,} frames"
    )
