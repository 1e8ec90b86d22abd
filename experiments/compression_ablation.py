"""What each ingredient of `growrl compress` adds at 1% of the parameters, on the tuning teachers.

    python -m experiments.compression_ablation [GAME...]

It goes on where it stopped, adds to results/compression-ablation.csv and prints the table. Students
are scored on 200 validation episodes that no choice has seen.
"""

import csv
import sys
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from torch import nn

import growrl
from experiments.teachers import KEPT, TUNING_GAMES, TUNING_SEED
from growrl.agents.environments import dimensions
from growrl.agents.evaluation import evaluate
from growrl.agents.fused import compile_distillation, greedy_actor
from growrl.agents.seeds import JUDGING_EPISODE, EpisodeSeeds
from growrl.agents.shapes import Sizer, grid_shell
from growrl.compression import search
from growrl.compression.settings import CompressionSettings
from growrl.compression.sources import read_teacher
from growrl.compression.students import build_student
from growrl.policies.budgets import Budget
from growrl.runs.assembly import isolated_torch
from growrl.runs.observer import Observer
from growrl.runs.settings import Settings

TABLE = Path(__file__).parent / "results" / "compression-ablation.csv"
EPISODES = 200
SETTINGS = CompressionSettings(target_parameters="1%", seed=TUNING_SEED)


def students(game: str, found: search.Search, size: int) -> Iterator[tuple[str, nn.Module]]:
    states, values = found.taught

    def taught(network: str, *, gates: bool = False, **given: object) -> nn.Module:
        net = build_student(network, states[:1], values.shape[1], TUNING_SEED)
        if gates:
            growrl.add_dendrites(net, "conv", kind="gating", seed=TUNING_SEED)
        compile_distillation(net)
        usual = {"learning_rate": search.FIRST_RATE, "value_weight": search.VALUE_WEIGHT}
        usual |= {"steps": SETTINGS.steps, "temperature": found.temperature, "seed": TUNING_SEED}
        growrl.distill(net, values, states, **usual, **given)
        return net

    yield "a plain network of that size", taught(Sizer(game, dueling=False).fit("conv:6-2x8", size))
    yield "a shell, thinned to that size", taught(grid_shell(size), target_parameters=size)
    chosen = found.students(Budget({"parameters": size}))[0]
    yield "with the regret", found.seen[0].net
    unrefined = [candidate for candidate in found.seen if not candidate.round]
    yield "the better of two shells", max(unrefined, key=lambda c: c.validation.mean).net
    yield "and of two refinements (the default)", chosen.net
    given = {"target_parameters": size, "regret_weight": search.REGRET_WEIGHTS[0]}
    yield "with the regret, and gating dendrites", taught(grid_shell(size), gates=True, **given)


def measure(game: str) -> list[list[object]]:
    teacher = read_teacher(KEPT / f"{game}-seed{TUNING_SEED}.safetensors", SETTINGS)
    with isolated_torch(Settings(env=game)), closing(teacher.protocol.make_environment()) as env:
        found = search.Search(teacher, env, SETTINGS, Observer())
        size, rows, scores = found.meet_teacher().size.parameters // 100, [], {}
        for name, net in [("teacher", teacher.net), *students(game, found, size)]:
            act, seeds = (
                greedy_actor(net, *dimensions(env)[:2]),
                EpisodeSeeds(TUNING_SEED, "validation"),
            )
            if net not in scores:
                scores[net] = evaluate(act, env, seeds, EPISODES, first=JUDGING_EPISODE)
            rows.append([game, name, f"{scores[net].mean:.2f}", f"{scores[net].sem:.2f}"])
            print(*rows[-1], flush=True)
    return rows


def stored() -> list[list[str]]:
    return list(csv.reader(TABLE.read_text().splitlines()))[1:] if TABLE.exists() else []


def main(games: list[str]) -> None:
    for game in games or TUNING_GAMES:
        if not any(row[0] == game for row in stored()):
            new = measure(game)
            with TABLE.open("a") as file:
                header = [] if file.tell() else [["game", "student", "return", "sem"]]
                csv.writer(file, lineterminator="\n").writerows(header + new)
    own = {game: float(mean) for game, name, mean, _ in stored() if name == "teacher"}
    for name in dict.fromkeys(row[1] for row in stored()):
        rows = [(game, float(m), float(sem)) for game, other, m, sem in stored() if other == name]
        cells = [f"{mean / own[game]:.2f} ± {sem / own[game]:.2f}" for game, mean, sem in rows]
        print(f"| {name} | {' | '.join(cells)} |")
    print("The columns are", ", ".join(own))


if __name__ == "__main__":
    main(sys.argv[1:])
