"""The manual's tables of the dendrite experiment: returns, the plateau, and ratios to each control.

    python -m experiments.dendrite_tables

It reads results/dendrites/, which dendrites.toml fills, and runs nothing.
"""

from dataclasses import replace
from pathlib import Path
from statistics import fmean, stdev

from growrl.studies.report.comparisons import compare_all
from growrl.studies.report.evidence import Evidence, gather
from growrl.studies.report.wording import estimate

STUDY = Path(__file__).parent / "results" / "dendrites"
DENDRITES = ("additive dendrites", "gating dendrites")
CONTROLS = ("no growth", "sham", "widened", "wide from the start")
BRANCH, SPAN = 2_000_000, 500_000  # the learning rate is constant until a span after the branch


def table(head: list[str], rows: list[list[str]]) -> None:
    for row in head, ["---"] * len(head), *rows:
        print(f"| {' | '.join(row)} |")
    print()


def returns(study: Evidence, arm: str) -> list[str]:
    sizes = [study.parameters(arm, game) for game in study.games]
    by_game = [study.returns(arm, game) for game in study.games]
    cells = [f"{fmean(each):.1f} ± {stdev(each):.1f}" for each in by_game]
    return [arm, f"{min(sizes):,.0f} to {max(sizes):,.0f}", *cells]


def level(study: Evidence, game: str, start: int) -> float:
    """The mean validation return without growth, over the span of frames after `start`."""
    curves = (run.curve for run in study.runs("no growth", game).values())
    return fmean(score for curve in curves for at, score in curve if start < at <= start + SPAN)


def main() -> None:
    study = gather([STUDY])
    seeds = {game: min(len(study.runs(arm, game)) for arm in study.arms) for game in study.games}
    print(f"Seeds with every arm finished: {seeds}\n")
    table(["arm", "parameters", *study.games], [returns(study, arm) for arm in study.arms])
    rows = [
        [f"{start:,} to {start + SPAN:,}", *(f"{level(study, g, start):.1f}" for g in study.games)]
        for start in (BRANCH - SPAN, BRANCH)
    ]
    table(["validation without growth, frames", *study.games], rows)
    rows = []
    for control in CONTROLS:
        comparisons = compare_all(replace(study, baseline=control))
        for arm in (*DENDRITES, *CONTROLS[1:]) if control == CONTROLS[0] else DENDRITES:
            found = comparisons[arm, control]
            estimates = *(found.ratios[game] for game in study.games), found.overall
            rows.append([arm, control, *map(estimate, estimates)])
    table(["arm", "over", *study.games, "IQM"], rows)


if __name__ == "__main__":
    main()
