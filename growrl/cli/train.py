"""Train an agent, growing and pruning it as a strategy says.

Settings come from the recipe and strategy, then from --config, then from flags.
Values in [brackets] are the defaults before a recipe or strategy changes them.
"""

import argparse
import itertools
import re
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from growrl.cli.display import RunDisplay, format_episodes, format_return
from growrl.cli.parsing import Parser, add_settings, add_switch, given_settings, user_path
from growrl.cli.signals import stop_requests
from growrl.errors import GrowrlError
from growrl.options import clean_key
from growrl.runs.folder import RunFolder
from growrl.runs.recipes import RECIPES, merge, resolve
from growrl.runs.settings import Settings
from growrl.runs.toml_files import read_settings

_ALIASES = {"env": ("-g", "--game"), "learning_rate": ("-a", "--alpha")}


def configure(parser: Parser) -> None:
    parser.usage = (
        "growrl train --env GAME [--strategy S] [--frames N] [--out DIR] [options]\n"
        "       growrl train --resume DIR [--frames N]\n"
        "       growrl train --from DIR --strategy S [--out DIR2] [options]"
    )
    folder: dict[str, Any] = {"type": user_path, "metavar": "DIR"}
    add = parser.add_argument
    add("--config", type=user_path, metavar="FILE", help="a TOML file of settings")
    add("--out", "-o", "--output", **folder, help="the run folder (default: a new one in runs/)")
    add("--overwrite", action="store_true", help="replace a run that is in the --out folder")
    origin = parser.add_mutually_exclusive_group().add_argument
    origin("--resume", "-l", "--loadfile", **folder, help="go on with the run in this folder")
    origin("--from", dest="source", **folder, help="branch off this run folder or checkpoint file")
    add("--verbose", "-v", action="store_true", help="print every validation")
    for flags, setting, value, meaning in (
        (("-s", "--save"), "keep_checkpoints", True, "--keep-checkpoints"),
        (("-r", "--replayoff"), "replay", False, "--no-replay"),
        (("-t", "--targetoff"), "target_network", False, "--no-target-network"),
    ):
        add_switch(parser, *flags, setting=setting, value=value, help=f"the same as {meaning}")
    add_settings(parser, Settings, aliases=_ALIASES)


def run(arguments: argparse.Namespace) -> None:
    file = read_settings(arguments.config) if arguments.config else {}
    flags = given_settings(arguments)
    try:
        out, summary = _train(arguments, file, flags)
    except GrowrlError as error:
        if _is_about(str(error), file) and not _is_about(str(error), flags):
            raise GrowrlError(f"{arguments.config}: {error}") from None
        raise
    _print_summary(RunFolder(out), summary)


def _train(
    arguments: argparse.Namespace, file: Mapping[str, Any], flags: Mapping[str, Any]
) -> tuple[Path, dict[str, Any]]:
    given, out, overwrite = merge(file, flags), arguments.out, arguments.overwrite
    if arguments.resume and out and out.resolve() != arguments.resume.resolve():
        raise GrowrlError("A resumed run stays in its folder. Leave out --out, or use --from.")
    settings = None if arguments.resume or arguments.source else resolve(given)
    with stop_requests() as stopping, closing(RunDisplay(arguments.verbose, stopping)) as display:
        from growrl.runs import launch

        if arguments.resume:
            return arguments.resume, launch.resume(arguments.resume, given, display)
        for key, flag in _outweighed(merge(file), flags):
            display.notice(f"{arguments.config} sets {key}, and --{flag} leaves that as it is.")
        if settings is None:
            with _run_folder(out, f"{arguments.source.resolve().stem}-branch") as out:
                return out, launch.branch(
                    arguments.source, given, out, display, overwrite=overwrite
                )
        with _run_folder(out, f"{settings.env}-{settings.strategy}") as out:
            return out, launch.start(settings, out, display, overwrite=overwrite)


def _outweighed(file: Mapping[str, Any], flags: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Settings of the file that win over what a flag would have brought with it, and that flag."""
    for flag, key in (("strategy", "plan"), ("frames", "budget")):
        if flag in flags and key in file.get("schedule", {}):
            yield f"schedule.{key}", flag
    recipes = {clean_key(layer["recipe"]) for layer in (file, flags) if "recipe" in layer}
    if len(recipes) == 2:
        theirs = {key for name, recipe in RECIPES.items() if name in recipes for key in recipe}
        if keys := sorted(theirs & set(file) - set(flags)):
            yield ", ".join(keys), "recipe"


def _is_about(message: str, values: Mapping[str, Any]) -> bool:
    """Whether `values` has the setting that `message` opens with, as in `seed: ...`."""
    table, _, rest = message.partition(": ")[0].partition(".")
    values = merge(values)
    return rest.partition(".")[0] in values.get(table, ()) if rest else table in values


@contextmanager
def _run_folder(out: Path | None, name: str) -> Iterator[Path]:
    """`out`, or a new folder in runs/ that goes again if nothing is written to it.

    Creating it is what claims the name, so that runs started together each get their own.
    """
    if out is not None:
        yield out
        return
    runs, name = Path("runs"), re.sub(r"[^\w.-]+", "-", name).lower()
    first_run = not runs.exists()
    runs.mkdir(exist_ok=True)
    for number in itertools.count(1):
        path = runs / f"{name}-{number}"
        with suppress(FileExistsError):
            path.mkdir()
            break
    try:
        yield path
    finally:
        with suppress(OSError):
            path.rmdir()
            if first_run:
                runs.rmdir()


def _print_summary(folder: RunFolder, summary: Mapping[str, Any]) -> None:
    start, final = summary["start_parameters"], summary["parameters"]
    score = format_return(summary["test_return_mean"], summary["test_return_sem"])
    manner = "" if summary["test_return_sem"] is None else "mean and standard error of "
    print(
        f"\nParameters   {start:,} at the start, {final:,} in the policy ({final / start:.1%})\n"
        f"Test return  {score} ({manner}{format_episodes(summary['test_episodes'])}, "
        f"after {summary['frames']:,} frames)\n"
        f"Plot         {folder.curves}\n"
        f"Policy       {folder.policy} ({summary['policy_bytes']:,} bytes)"
    )
