"""The README's plot: relative return against parameters, and against multiply-adds.

    python -m experiments.benchmark.figure

It reads the stored students and two studies in results/, and runs nothing.
"""

from collections.abc import Iterable
from pathlib import Path
from statistics import geometric_mean
from typing import NamedTuple

from matplotlib.figure import Figure

from experiments.compression import students as compression
from growrl.studies.intervals import Estimate
from growrl.studies.report.comparisons import compare_all
from growrl.studies.report.drawing import INK, SCREEN, Medium, look, size_axis
from growrl.studies.report.evidence import read_evidence

ROOT = Path(__file__).parents[2]
SIZES = {"parameters": "parameters", "macs": "multiply-adds"}
STUDIES = ("final", "start-small")
ARMS = {
    "prune 5%": "prune, with no teacher",
    "grow-prune 5%, scratch": "a plain network, trained small",
    "start-small": "start-small",
}


class Point(NamedTuple):
    shares: dict[str, float]
    """Of the dense network's size, as the geometric mean over runs."""
    score: Estimate


def point(pairs: Iterable[tuple[dict, dict]], score: Estimate) -> Point:
    """`pairs` has the sizes of each small network, and those of its dense one."""
    ratios = [{key: int(own[key]) / int(dense[key]) for key in SIZES} for own, dense in pairs]
    return Point({key: geometric_mean(row[key] for row in ratios) for key in SIZES}, score)


def compressed(budget: str) -> Point:
    rows = [row for row in compression.stored() if row["budget"] == budget]
    pairs = ((row, {key: row[f"teacher_{key}"] for key in SIZES}) for row in rows)
    return point(pairs, compression.relative(budget))


def series() -> dict[str, list[Point]]:
    found = {
        f"compress, to a budget of {SIZES[key]}": [compressed(f"{share} {key}") for share in shares]
        for key, shares in compression.COMMANDS
    }
    study = read_evidence([Path(__file__).parent / "results" / name for name in STUDIES])
    comparisons = compare_all(study)
    for arm, label in ARMS.items():
        pairs = (
            (dict(run.summary), dict(study.runs(study.baseline, game)[seed].summary))
            for game in study.games
            for seed, run in study.runs(arm, game).items()
        )
        found[label] = [point(pairs, comparisons[arm, study.baseline].overall)]
    return found


def draw(_: Medium) -> Figure:
    figure, found = Figure(figsize=(7.6, 3.7), dpi=150, layout="constrained"), series()
    panels = figure.subplots(1, 2, sharey=True)
    for axes, (key, name) in zip(panels, SIZES.items(), strict=True):
        axes.axhline(1, color=INK, linestyle=":", linewidth=1)
        axes.errorbar(1, 1, linestyle="", label="the dense network", **look(0))
        for place, (label, points) in enumerate(found.items(), 1):
            scores = [each.score for each in points]
            errors = [[s.value - s.low for s in scores], [s.high - s.value for s in scores]]
            shares, values = [each.shares[key] for each in points], [s.value for s in scores]
            line = "-" if points[1:] else ""
            axes.errorbar(shares, values, errors, linestyle=line, label=label, **look(place))
        size_axis(axes, share=True)
        axes.set_xlabel(f"share of the dense {name}")
    panels[0].set_ylabel("relative test return\n(IQM, 95% interval)")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=2)
    return figure


if __name__ == "__main__":
    for name, image in SCREEN.files("return-against-size", draw).items():
        (ROOT / "docs" / "images" / name).write_bytes(image)
