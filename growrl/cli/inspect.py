"""Show a policy layer by layer, with what growing and pruning leave alone, and why."""

import argparse
from typing import Any

from growrl.cli.parsing import Parser
from growrl.cli.tables import print_table
from growrl.files import as_path
from growrl.format.graph import member
from growrl.format.policy import PolicyFile, read_policy
from growrl.format.summary import LayerSummary
from growrl.runs.folder import policy_path
from growrl.runs.wording import format_return, printable

_COLUMNS = ["layer", "kind", "weight", "dendrites", "masked", "parameters", "multiply-adds"]


def configure(parser: Parser) -> None:
    parser.add_argument("policy", type=as_path, help="a policy file, or a run folder")


def run(arguments: argparse.Namespace) -> None:
    path = policy_path(arguments.policy)
    policy = read_policy(path)
    print(f"{'Policy':<13}{path} ({policy.dtype}, {path.stat().st_size:,} bytes)")
    for label, text in _facts(policy).items():
        print(f"{label:<13}{printable(text)}")
    print()
    rows = [_row(policy, layer) for layer in policy.layers]
    total = ["total", "", "", "", "", f"{policy.parameters:,}", f"{policy.macs:,}"]
    print_table(_COLUMNS, [*rows, total], left=4)
    notes = [
        f"  {_name(layer)}: {reason} (no {', '.join(operations)})"
        for layer in policy.layers
        for reason, operations in layer.left_alone.items()
    ]
    if notes:
        print("\nLeft alone:", *map(printable, notes), sep="\n")


def _facts(policy: PolicyFile) -> dict[str, str]:
    info, facts = policy.info, {}
    if "env" in info:
        actions = f", {info['actions']} actions" if "actions" in info else ""
        facts["Environment"] = f"{info['env']}{actions}"
    if policy.signature is not None:
        dtypes = ", ".join(dict.fromkeys(part.dtype for part in policy.signature.inputs))
        facts["Observation"] = f"{policy.signature.shapes}, {dtypes}"
    if type(info.get("frames")) is int:
        seed = f", seed {info['seed']}" if "seed" in info else ""
        facts["Training"] = f"{info['frames']:,} frames{seed}"
    if (test := _test(info.get("test"))) is not None:
        facts["Test return"] = test
    facts["Runs"] = (
        "alone, in growrl.runtime"
        if policy.graph
        else f"only through growrl.load(path, into=...), because {policy.no_graph}"
    )
    facts["Written by"] = ", ".join(f"{name} {number}" for name, number in policy.versions.items())
    return facts


def _test(test: Any) -> str | None:
    """`info` is the exporter's own data, so any part of it may be missing or of another type."""
    try:
        score = format_return(test["return_mean"], test.get("return_sem"))
    except (KeyError, TypeError, ValueError, OverflowError):
        return None
    return f"{score} over {test['episodes']} episodes" if "episodes" in test else score


def _row(policy: PolicyFile, layer: LayerSummary) -> list[str]:
    plan = policy.blueprint.layers.get(layer.name)
    activations = [dendrite.activation for dendrite in plan.dendrites] if plan else []
    names = [member(layer.name, key) for key in ("weight", "dendrites.weight")]
    masks = [policy.weights.masks[name] for name in names if name in policy.weights.masks]
    weights = sum(
        policy.weights.tensors[name].size for name in names if name in policy.weights.tensors
    )
    return [
        _name(layer),
        layer.kind,
        "x".join(map(str, layer.shape)),
        f"{len(activations)} {'/'.join(dict.fromkeys(activations))}" if activations else "-",
        f"{sum((~mask).sum() for mask in masks) / max(weights, 1):.1%}" if masks else "-",
        f"{layer.parameters:,}",
        f"{layer.macs:,}",
    ]


def _name(layer: LayerSummary) -> str:
    return layer.name or "(network)"
