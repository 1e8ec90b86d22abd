"""What each ingredient of `growrl compress` adds at 1% of the parameters, on the tuning teachers.

    python -m experiments.compression.ablation [GAME...]

It goes on where it stopped, and adds to results/ablation.csv. Students are
scored on 200 validation episodes that no choice has seen. Each is made three times, from other
states and weights, since two students of one method differ about as much as two methods do.
"""

import csv
import sys
from collections.abc import Iterator
from contextlib import closing
from itertools import product
from pathlib import Path

from torch import nn

import growrl
from experiments.compression.teachers import KEPT, TUNING_GAMES, TUNING_SEED
from growrl.agents.environments import observations_in
from growrl.agents.fused import descend, greedy_actor
from growrl.agents.isolation import isolated_torch
from growrl.agents.seeds import JUDGING_EPISODE
from growrl.agents.shapes import Sizer, grid_shell
from growrl.compression import lessons, search
from growrl.compression.progress import Progress
from growrl.compression.settings import CompressionSettings
from growrl.compression.students import build_student
from growrl.policies.budgets import Budget
from growrl.runs.observer import Observer
from growrl.teachers.sources import read_teacher

TABLE = Path(__file__).parent / "results" / "ablation.csv"
EPISODES, SEEDS = 200, range(TUNING_SEED, TUNING_SEED + 3)


def students(
    game: str, found: search.Search, size: int, settings: CompressionSettings
) -> Iterator[tuple[str, nn.Module]]:
    (states, values), seed = found.lessons.examples, settings.seed

    def taught(network: str, *, gates: bool = False, **given: object) -> nn.Module:
        net = build_student(network, states[:1], values.shape[1], seed)
        if gates:
            growrl.add_dendrites(net, "conv", kind="gating", seed=seed)
        usual = {"learning_rate": search.FIRST_RATE, "value_weight": lessons.VALUE_WEIGHT}
        usual |= {"steps": settings.steps, "temperature": found.lessons.temperature, "seed": seed}
        growrl.distill(net, values, states, descent=descend, **usual, **given)
        return net

    yield "a plain network of that size", taught(Sizer(game, dueling=False).fit("conv:6-2x8", size))
    chosen = found.students(Budget({"parameters": size}))[0]
    yield "a shell, thinned to that size", found.seen[1][1].net
    yield "with the regret", found.seen[0][1].net
    unrefined = [candidate for _, candidate in found.seen if not candidate.round]
    yield "the better of those two", max(unrefined, key=lambda c: c.validation.mean).net
    yield "and of two refinements (the default)", chosen.net
    given = {"target_parameters": size, "regret_weight": lessons.REGRET_WEIGHT}
    yield "with the regret, and gating dendrites", taught(grid_shell(size), gates=True, **given)


def measure(game: str, seed: int) -> list[list[object]]:
    settings = CompressionSettings(target_parameters="1%", seed=seed, reinforce_frames=0)
    teacher = read_teacher(KEPT / f"{game}-seed{TUNING_SEED}.safetensors", settings, {})
    with isolated_torch(0), closing(teacher.protocol.make_environment()) as env:
        found = search.Search(teacher, env, settings, Progress(Observer()))
        size, rows, scores = found.meet_teacher().size.parameters // 100, [], {}
        protocol = teacher.protocol.replace(seed=seed)
        for name, net in [("teacher", teacher.net), *students(game, found, size, settings)]:
            if net not in scores:
                act = greedy_actor(net, *observations_in(env))
                scores[net] = protocol.play_validation(act, env, EPISODES, first=JUDGING_EPISODE)
            rows.append([game, seed, name, f"{scores[net].mean:.2f}"])
            print(*rows[-1], flush=True)
    return rows


def stored() -> list[list[str]]:
    return list(csv.reader(TABLE.read_text().splitlines()))[1:] if TABLE.exists() else []


def main(games: list[str]) -> None:
    for game, seed in product(games or TUNING_GAMES, SEEDS):
        if not any(row[:2] == [game, str(seed)] for row in stored()):
            new = measure(game, seed)
            with TABLE.open("a") as file:
                header = [] if file.tell() else [["game", "seed", "student", "return"]]
                csv.writer(file, lineterminator="\n").writerows(header + new)


if __name__ == "__main__":
    main(sys.argv[1:])
