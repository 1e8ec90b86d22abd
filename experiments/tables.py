"""Write the tables of the README and the manual from the stored results. It plays no episode.

    python -m experiments.tables

A page asks for a table with a line such as `<!-- table: by-size -->`, and the table that
follows that line is replaced. A test fails when a page differs from what this would write.
"""

import csv
import json
import re
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from itertools import chain, product
from math import log2
from pathlib import Path
from statistics import fmean, stdev

from scipy.stats import trim_mean

from experiments.firmware.tables import fast_students, firmware  # noqa: F401
from growrl.agents.names import GAMES
from growrl.studies.report.comparisons import COSTS, Comparison, compare_all
from growrl.studies.report.evidence import Evidence, read_evidence
from growrl.studies.wording import estimate

HERE = Path(__file__).parent
PAGES = [HERE.parent / "README.md", HERE.parent / "docs/reference/benchmark.md"]
PAGES += sorted(HERE.parent.glob("docs/explanation/*.md"))
TITLES = {game: game.replace("_", " ").title() for game in GAMES}

Rows = Iterator[list[str]]

# The best of nine dense agents on each game at 10M frames, in table 1 of the V-SHARE paper.
PUBLISHED = ("56", "54", "63", "132", "282")
PUBLISHED_METHODS = ("static-sparse", "set", "rigl", "gradual")


@cache
def study(question: str, *names: str) -> Evidence:
    return read_evidence([HERE / question / "results" / name for name in names])


def compared(evidence: Evidence, arm: str, other: str) -> Comparison:
    return compare_all(replace(evidence, arms=[arm], baseline=other, controls={}))[arm, other]


def read_csv(path: str) -> list[dict[str, str]]:
    return list(csv.DictReader((HERE / path).read_text().splitlines()))


def spread(values: list[float], digits: int = 1) -> str:
    return f"{fmean(values):.{digits}f} ± {stdev(values):.{digits}f}"


def ratios(found: Comparison) -> list[str]:
    return [*(f"{found.ratios[game].value:.2f}" for game in GAMES), estimate(found.overall)]


def _label(method: str) -> str:
    return {"dense": "dense", "small": "a plain small network"}.get(method, f"`{method}`")


@cache
def _over_dense() -> dict[str, list[Comparison]]:
    """The methods that have an arm at each size, by falling return at the larger one."""
    evidence = study("benchmark", "")
    found = {
        method: [compared(evidence, arm, "dense") for arm in arms]
        for method, arms in evidence.methods.items()
        if len(arms) > 1
    }
    return dict(sorted(found.items(), key=lambda item: -item[1][0].overall.value))


def by_size() -> Rows:
    yield ["over the dense network", "test return at 5%", "at 1%", "training times"]
    for method, own in _over_dense().items():
        times = ", ".join(f"{each.costs['training_time']:.1f}" for each in own)
        yield [_label(method), *(estimate(each.overall) for each in own), times]


def lead() -> Rows:
    """Our methods over the published one that has the highest return at each size."""
    evidence, found = study("benchmark", ""), _over_dense()
    published = [method for method in found if method in PUBLISHED_METHODS]
    best = [max(published, key=lambda m: found[m][size].overall.value) for size in (0, 1)]
    yield ["method", f"over `{best[0]}` at 5%", f"over `{best[1]}` at 1%"]
    rivals = [evidence.methods[method][size] for size, method in enumerate(best)]
    for method in found:
        if method not in (*PUBLISHED_METHODS, "small"):
            pairs = zip(evidence.methods[method], rivals, strict=True)
            yield [_label(method), *(estimate(compared(evidence, *pair).overall) for pair in pairs)]


def by_game() -> Rows:
    evidence = study("benchmark", "")
    sizes = {arm: fmean(evidence.parameters(arm, game) for game in GAMES) for arm in evidence.arms}
    yield ["method", "parameters", *TITLES.values()]
    for arm in sorted(sizes, key=lambda arm: -round(log2(sizes[arm]))):
        cells = (spread(evidence.returns(arm, game)) for game in GAMES)
        yield [_label(evidence.method_of[arm]), f"{sizes[arm]:,.0f}", *cells]
    yield ["best published, 10M frames", "", *PUBLISHED]


def _beside_control(evidence: Evidence, arm: str, control: str, described: str) -> Rows:
    """A growing arm's costs and return over dense, and its return over that of `control`."""
    yield [f"`{arm}`", *TITLES.values(), "IQM"]
    for cost in "parameters", "training_time":
        shares = [
            [
                getattr(run.summary, cost) / evidence.mean(cost, "dense", game)
                for run in evidence.runs(arm, game).values()
            ]
            for game in GAMES
        ]
        overall = trim_mean(list(chain(*shares)), 0.25)
        cells = (f"{share:.2f}" for share in (*map(fmean, shares), overall))
        yield [f"{COSTS[cost]}, over dense", *cells]
    yield ["return, over dense", *ratios(compared(evidence, arm, "dense"))]
    yield [f"return, over {described}", *ratios(compared(evidence, arm, control))]


def growth() -> Rows:
    evidence = study("benchmark", "", "final-shapes")
    return _beside_control(evidence, "grow", "final shape", "its final shape")


def early_dendrites() -> Rows:
    evidence = read_evidence([HERE / "benchmark/results", HERE / "dendrites/results/wider"])
    return _beside_control(evidence, "dendrites", "wider", "as many parameters in hidden units")


def schedule() -> Rows:
    evidence = study("benchmark", "schedule")
    yield ["Breakout", *evidence.arms]
    yield ["test return", *(spread(evidence.returns(arm, "breakout")) for arm in evidence.arms)]


def recipes() -> Rows:
    fast, evidence = study("recipes", "fast"), study("benchmark", "")
    newer = {("large-batch", game): evidence.results["dense", game] for game in GAMES}
    both = replace(fast, results=fast.results | newer)
    yield ["over `fast`", *TITLES.values(), "IQM"]
    yield ["`large-batch`", *ratios(compared(both, "large-batch", "dense"))]


def continuous() -> Rows:
    rows = read_csv("continuous/results/zoo.csv")

    def own(*key: str) -> list[dict[str, str]]:
        return [row for row in rows if (row["agent"], row["student"], row["budget"]) == key]

    def shares(*key: str) -> str:
        found = [float(row["return"]) / float(row["teacher_return"]) for row in own(*key)]
        if len(found) < 3:
            return f"{fmean(found):.2f} ({len(found)} of 3 seeds)" if found else "not measured"
        return spread(found, 2)

    yield ["teacher", "its return", "parameters", "`compress`", "plain", "linear", "minutes"]
    for agent in dict.fromkeys(row["agent"] for row in rows):
        sizes = {
            row["budget"] for row in rows if (row["agent"], row["student"]) == (agent, "pruned")
        }
        for size in sorted(sizes, key=int, reverse=True):
            pruned = own(agent, "pruned", size)
            teacher = (f"{float(pruned[0][key]):,.0f}" for key in ("teacher_return", "teacher_sem"))
            cells = [shares(agent, kind, size) for kind in ("pruned", "plain")]
            cells += [shares(agent, "linear", "0"), str(max(float(r["minutes"]) for r in pruned))]
            yield [agent.rpartition("-v")[0], " ± ".join(teacher), f"{int(size):,}", *cells]


def ablation() -> Rows:
    found: dict[str, dict[str, list[float]]] = {}
    for row in read_csv("compression/results/ablation.csv"):
        found.setdefault(row["student"], {}).setdefault(row["game"], []).append(
            float(row["return"])
        )
    teacher = found.pop("teacher")
    games = sorted(teacher)
    yield ["student", *(TITLES[game] for game in games), "mean"]
    for name, own in found.items():
        shares = [[score / fmean(teacher[game]) for score in own[game]] for game in games]
        yield [name, *(spread(each, 2) for each in shares), f"{fmean(map(fmean, shares)):.2f}"]


def dendrite_ratios() -> Rows:
    evidence, additive = study("dendrites", "dendrites"), "additive dendrites"
    yield ["arm", "IQM, over no growth", "additive dendrites, over it"]
    for arm in additive, "gating dendrites", "sham", "widened", "wide from the start":
        pairs = (arm, "no growth"), (additive, arm)
        yield [
            arm,
            *(estimate(compared(evidence, a, b).overall) if a != b else "" for a, b in pairs),
        ]


def twin_verdicts() -> Rows:
    lines = (HERE / "verdicts/results/twin.jsonl").read_text().splitlines()
    groups: dict[tuple[str, str], list[dict]] = {}
    for trial in map(json.loads, lines):
        if trial["seed"] < 100:  # the margin was set on seed 100
            growth = "sham" if trial["case"] == "sham" else "needed"
            when = "early" if trial["frame"] <= 500_000 else "late"
            groups.setdefault((growth, when), []).append(trial)
    yield ["growth", "when", "trials", "kept by `twin`", "kept by `history`"]
    for key in product(("sham", "needed"), ("early", "late")):
        trials = groups[key]
        kept = (sum(trial[verdict] for trial in trials) for verdict in ("kept", "history_keeps"))
        yield [*key, str(len(trials)), *(f"{n} ({n / len(trials):.0%})" for n in kept)]


def atari() -> Rows:
    yield ["policy", "trained on", "steps", "parameters", "test return"]
    for row in sorted(read_csv("atari/results/games.csv"), key=lambda row: row["env"]):
        sizes = (f"{int(row[key]):,}" for key in ("steps", "parameters"))
        score = f"{float(row['return']):,.1f} ± {float(row['sem']):,.1f}"
        yield [f"`{row['name']}`", f"`{row['env']}`", *sizes, score]


def _markdown(found: re.Match[str]) -> str:
    head, *body = globals()[found[1].replace("-", "_")]()
    lines = [f"| {' | '.join(row)} |\n" for row in (head, ["---"] * len(head), *body)]
    return f"<!-- table: {found[1]} -->\n" + "".join(lines)


def pages() -> dict[Path, str]:
    """The text that each page should have."""
    table = re.compile(r"<!-- table: ([\w-]+) -->\n(?:\|.*\n)*")
    return {page: table.sub(_markdown, page.read_text(encoding="utf-8")) for page in PAGES}


if __name__ == "__main__":
    for page, text in pages().items():
        page.write_text(text, encoding="utf-8")
