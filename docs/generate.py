"""Writes the generated pages of the reference from the code. `make docs` runs it.

The pages are committed, so that they can be read in the repository. A test fails if one is stale.
"""

import argparse
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

import griffe

import growrl
from growrl.cli import COMMANDS
from growrl.cli.parsing import SETTING, Parser, add_settings
from growrl.compression.settings import CompressionSettings
from growrl.evaluation.protocol import Protocol
from growrl.format.operations import OPERATIONS
from growrl.options import Options
from growrl.plugins import BUILT_IN, find
from growrl.runs.history import COLUMNS
from growrl.runs.recipes import RECIPES
from growrl.runs.settings import Settings
from growrl.studies import records
from growrl.studies.spec import ArmSpec, ScratchSpec, SweepSpec
from growrl.studies.tuning.plan import TuneOptions, TuneSpec
from growrl.tracking.steps.settings import StepSettings

HERE = Path(__file__).parent
NOTE = "<!-- docs/generate.py writes this page from the code. Edit the code, and run make docs. -->"

# Beside `growrl.__all__`: names that are imported from their own module, and what calls give back.
ELSEWHERE = (
    "runtime.load_policy",
    "integrations.sb3.TrackerCallback",
    "errors.StoppedError",
    "errors.InterruptedWorkError",
    "errors.NotYetError",
    "options.Count",
    "plugins.choices",
    "plugins.find",
    "plugins.plugin_setting",
    "surgery.LeftAloneWarning",
    "surgery.OutOfReachError",
    "surgery.TooLargeError",
    "surgery.adopt",
    "surgery.dendrite_kind",
    "surgery.dormant_units",
    "surgery.prospects",
)
GIVEN = (
    "runtime.policy.Policy",
    "runs.training.RunResult",
    "evaluation.protocol.PolicyEvaluation",
    "compression.results.CompressionResult",
    "compression.search.Candidate",
    "studies.launch.SweepResult",
    "studies.report.publish.Report",
    "surgery.transaction.edits.Change",
    "surgery.analysis.sizes.Size",
    "tracking.decisions.Event",
    "tracking.decisions.Decision",
    "tracking.decisions.Row",
    "tracking.tracker.Best",
    "tracking.steps.base.Context",
    "tracking.triggers.Phase",
    "surgery.analysis.units.Units",
)
# Members that have no underscore because other modules use them, but that are not for users.
INTERNAL = {
    "Step": {"step", "overrides", "uses", "as_table"},
    "Units": {"group", "activity"},
    "Dendrite": {"layer", "weight", "bias", "links", "unit_axes", "input_axes"},
    "GrowrlError": {"places", "describe"},
    "Policy": {"observation_shape", "env_observation_shape", "dtype", "inputs"},
    "TrackerCallback": {"model"},
    "Candidate": {"shape", "round"},
    "Change": {"new", "to_json"},
    "PolicyEvaluation": {"as_info"},
}


def table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    def line(cells: Sequence[Any]) -> str:
        return "| " + " | ".join(" ".join(str(c).split()).replace("|", r"\|") for c in cells) + " |"

    return "\n".join(map(line, [header, ["---"] * len(header), *rows]))


def quoted(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


@cache
def source() -> Any:
    return griffe.load("growrl", search_paths=[HERE.parent], docstring_parser="google")


def located(thing: Any) -> Any:
    return source()[f"{thing.__module__}.{thing.__qualname__}".removeprefix("growrl.")]


def text_of(item: Any) -> str:
    return item.docstring.value if item.docstring else ""


def call_of(item: Any) -> str:
    parts, starred = [], False
    for parameter in item.parameters:
        name, kind = parameter.name, parameter.kind.name
        if name == "self" or name.startswith("_"):
            continue
        if kind == "keyword_only" and not starred:
            parts.append("*")
        starred |= kind in ("keyword_only", "var_positional")
        if stars := {"var_positional": "*", "var_keyword": "**"}.get(kind):
            parts.append(stars + name)
        else:
            parts.append(name if parameter.default is None else f"{name}={parameter.default}")
    return f"{item.name}({', '.join(parts)})"


def members(item: Any) -> Iterator[tuple[str, str]]:
    for name, member in item.all_members.items():
        owner = member.final_target.parent if member.is_alias else item
        hidden = name.startswith("_") or name in INTERNAL.get(item.name, ())
        if hidden or (owner is not item and not owner.path.endswith(".Evaluation")):
            continue
        if member.is_function and member.docstring:
            yield f"`{call_of(member)}`", text_of(member)
        elif member.is_attribute and (member.docstring or member.annotation):
            yield f"`{name}`", text_of(member) or f"Of type `{member.annotation}`."


def entry(title: str, item: Any, *, called: bool) -> Iterator[str]:
    yield f"### {title}"
    if called and (item.is_function or "__init__" in item.members) and item.name != "Schedule":
        yield f"```py\n{call_of(item)}\n```"
    for section in item.docstring.parsed if item.docstring else ():
        if section.kind.value == "text":
            yield section.value
        elif section.kind.value == "returns":
            yield "Returns: " + " ".join(part.description for part in section.value)
        elif section.kind.value == "raises":
            yield from (f"Raises `{part.annotation}`: {part.description}" for part in section.value)
        else:
            rows = ((f"`{part.name}`", part.description) for part in section.value)
            yield table([section.kind.value.removesuffix("s"), "meaning"], rows)
    if item.name == "Schedule":
        yield "Its arguments are [the schedule's settings](settings.md#the-schedule)."
    elif item.is_class and (rows := list(members(item))):
        yield table(["member", "meaning"], rows)


def python_page() -> Iterator[str]:
    yield "# Python"
    yield "## Public names"
    for name in sorted(set(growrl.__all__) - {"runtime"}, key=str.lower):
        yield from entry(f"growrl.{name}", located(getattr(growrl, name)), called=True)
    for path in ELSEWHERE:
        yield from entry(f"growrl.{path}", source()[path], called=True)
    yield "## What you are given"
    yield "Calls return these, or plug-ins get them. Their members are public, but no import path."
    for path in GIVEN:
        yield from entry(path.rpartition(".")[2], source()[path], called=False)


def flag_rows(actions: Iterable[argparse.Action]) -> Iterator[tuple[str, str]]:
    for action in actions:
        value = f" `{action.metavar}`" if action.option_strings and action.metavar else ""
        names = quoted(action.option_strings or [action.dest])
        yield names + value, (action.help or "").replace("%%", "%")


def commands_page() -> Iterator[str]:
    yield "# Commands"
    for name in COMMANDS:
        module, parser = import_module(f"growrl.cli.{name}"), Parser(add_help=False)
        module.configure(parser)
        yield f"## growrl {name}"
        for paragraph in f"{module.__doc__}\n\n{parser.epilog or ''}".strip().split("\n\n"):
            if commands := re.findall(r"^ +(growrl .*)", paragraph, re.MULTILINE):
                yield "```sh\n" + "\n".join(commands) + "\n```"
            else:
                yield paragraph.strip()
        yield table(["argument", "meaning"], flag_rows(parser._actions))
    yield from ("## Exit statuses and limits", *described("cli"))


def keys(options: type[Options]) -> str:
    parser = Parser(add_help=False)
    add_settings(parser, options)
    rows = []
    for action in parser._actions:
        if "." not in (key := action.dest.removeprefix(SETTING)) and action.help:
            choices = str(action.metavar).startswith("{")
            values = f"One of {quoted(action.metavar[1:-1].split(','))}. " if choices else ""
            rows.append((f"`{key}`", values + action.help.replace("%%", "%")))
    return table(["setting", "meaning [default; limit]"], rows)


def settings_page() -> Iterator[str]:
    yield "# Settings"
    yield "Each is a key in a TOML file, a keyword in Python and, with hyphens, a flag."
    yield from ("## A run", keys(Settings), "## Recipes")
    yield "Each [recipe](../explanation/recipes.md) replaces some of those defaults."
    changes = {n: quoted(f"{k} = {v}" for k, v in own.items()) for n, own in RECIPES.items()}
    yield table(["recipe", "settings"], ((f"`{n}`", own or "none") for n, own in changes.items()))
    yield from ("## The schedule", keys(growrl.Schedule), "## Steps")
    yield f"Every step also takes {quoted(StepSettings.model_fields)}."
    steps = {name: find("step", name) for name in BUILT_IN["step"]}
    rows = (
        (
            f"`{n}`",
            s.__doc__,
            quoted(k for k in s.model_fields if k not in StepSettings.model_fields),
        )
        for n, s in steps.items()
    )
    yield table(["step", "what it does", "its own settings"], rows)
    for kind, title in ("trigger", "Triggers"), ("criterion", "Criteria"):
        yield f"## {title}"
        yield table([kind, "meaning"], ((f"`{n}`", find(kind, n).__doc__) for n in BUILT_IN[kind]))
    for title, options in {
        "Compression": CompressionSettings,
        "A test": Protocol,
        "A sweep's file": SweepSpec,
        "An arm of a sweep": ArmSpec,
        "The scratch table": ScratchSpec,
        "A tuning file": TuneSpec,
        "The tune table": TuneOptions,
    }.items():
        yield from (f"## {title}", keys(options))
    yield from ("## The default search space", *described("studies.tuning.space"))


def described(*modules: str) -> Iterator[str]:
    """Each module's docstring, after its first line, is the description of what it stores."""
    return (text_of(source()[module]).partition("\n\n")[2] for module in modules)


def formats_page() -> Iterator[str]:
    yield "# File formats"
    yield "A policy is at version 1 or 2, and run and study folders are at version 1."
    yield "Every later release opens the examples in `tests/fixtures`."
    yield "## A policy"
    yield from described("format.policy", "format.spaces", "format.actions", "format.normaliser")
    yield from ("### Tensors", *described("format.encoding", "format.packing"))
    yield from ("### Limits", *described("format.checks"))
    yield from ("### The graph", *described("format.graph"))
    rows = []
    for name, schema in sorted(OPERATIONS.items()):
        counts = schema.inputs
        inputs = counts[0] if len(counts) == 1 else f"{counts[0]} to {counts[-1]:,}"
        rows.append((f"`{name}`", inputs, quoted(schema.required), quoted(schema.optional)))
    yield table(["operation", "inputs", "attributes", "optional attributes"], rows)
    yield from ("## An ONNX file", *described("policies.onnx_file"))
    yield from ("## A C header", *described("policies.c.interface"))
    yield from ("### In integers", *described("policies.integer.program"))
    yield from ("## A run folder", *described("runs.folder"))
    yield table(["file", "columns"], ((f"`{file}`", quoted(own)) for file, own in COLUMNS.items()))
    yield from described("runs.results", "runs.checkpoints")
    yield from ("## A study folder", *described("studies.folder"))
    for name in ("Manifest", "ArmRecord", "Entry", "GridPoint", "Tuning", "TrialRecord", "Result"):
        yield from entry(name, located(getattr(records, name)), called=False)
    yield from ("## A report", *described("studies.report.publish"))


def pages() -> dict[Path, str]:
    made = {
        "python": python_page(),
        "commands": commands_page(),
        "settings": settings_page(),
        "formats": formats_page(),
    }
    return {
        HERE / "reference" / f"{name}.md": "\n\n".join([NOTE, *blocks]) + "\n"
        for name, blocks in made.items()
    }


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8")
