"""Train an agent, growing and pruning it as a strategy says.

Settings come from the recipe and strategy, then from --config, then from flags.
Values in [brackets] are the defaults before a recipe or strategy changes them.
"""

import argparse
from typing import Any

from growrl.cli.parsing import SETTING, Parser, add_settings, given_settings
from growrl.files import as_path
from growrl.runs.folder import RunFolder
from growrl.runs.settings import Settings
from growrl.runs.training import train
from growrl.runs.wording import counted, format_return

_ALIASES = {"env": ("-g", "--game"), "learning_rate": ("-a", "--alpha")}
_COMMON = (
    *("env", "recipe", "network", "strategy", "frames", "seed", "device", "learning_rate"),
    *("schedule.plan", "schedule.target_parameters"),
)
_EXAMPLES = """examples:
  growrl train --env breakout --frames 200k
  growrl train --env asterix --strategy grow-prune --out runs/small
  growrl train --env CartPole-v1 --schedule.target-parameters 200

--help-all lists every setting, and the short flags -s -r -t of MinAtar's DQN."""


def configure(parser: Parser) -> None:
    parser.usage = (
        "growrl train --env GAME [--strategy S] [--frames N] [--out DIR] [options]\n"
        "       growrl train --resume DIR [--frames N]\n"
        "       growrl train --from DIR --strategy S [--out DIR2] [options]"
    )
    folder: dict[str, Any] = {"type": as_path, "metavar": "DIR"}
    add = parser.add_argument
    add("--config", type=as_path, metavar="FILE", help="a TOML file of settings")
    add("--out", "-o", "--output", **folder, help="the run folder (default: a new one in runs/)")
    add("--overwrite", action="store_true", help="replace a run that is in the --out folder")
    origin = parser.add_mutually_exclusive_group().add_argument
    origin("--resume", "-l", "--loadfile", **folder, help="go on with the run in this folder")
    origin(
        "--from", dest="branch_from", **folder, help="branch off this run folder or checkpoint file"
    )
    add("--verbose", "-v", action="store_true", help="print every validation")
    for flags, setting, value, meaning in (
        (("-s", "--save"), "keep_checkpoints", True, "--keep-checkpoints"),
        (("-r", "--replayoff"), "replay", False, "--no-replay"),
        (("-t", "--targetoff"), "target_network", False, "--no-target-network"),
    ):
        how: dict[str, Any] = {"action": "store_const", "const": value, "dest": SETTING + setting}
        add(*flags, **how, default=argparse.SUPPRESS, help=f"the same as {meaning}")
    add_settings(parser, Settings, aliases=_ALIASES)
    parser.epilog = _EXAMPLES
    parser.abridge(_COMMON)


def run(arguments: argparse.Namespace) -> None:
    options = {key: value for key, value in vars(arguments).items() if not key.startswith(SETTING)}
    result = train(**options, **given_settings(arguments))
    folder, summary = RunFolder(result.folder), result.summary
    start, final = summary["start_parameters"], summary["parameters"]
    score = format_return(summary["test_return_mean"], summary["test_return_sem"])
    manner = "" if summary["test_return_sem"] is None else "mean and standard error of "
    print(
        f"\nParameters   {start:,} at the start, {final:,} in the policy ({final / start:.1%})\n"
        f"Test return  {score} ({manner}{counted(summary['test_episodes'], 'episode')}, "
        f"after {summary['frames']:,} frames)\n"
        f"Plot         {folder.curves}\n"
        f"Policy       {folder.policy} ({summary['policy_bytes']:,} bytes)"
    )
