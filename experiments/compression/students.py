"""`growrl compress` with its defaults, on the teachers of seeds 0 to 2 of every game.

    python -m experiments.compression.students [GAME...]

It goes on where it stopped, adds a row for each student to results/students.csv, and keeps the
students in results/students/. With no game, it also copies the 1% student of each shipped teacher
to checkpoints/. A teacher's three students take about five minutes on a core.
"""

import csv
import shutil
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import growrl
from experiments.compression.teachers import KEPT, SEEDS, SHIPPED
from growrl.agents.names import GAMES
from growrl.runtime import load_policy
from growrl.studies.intervals import Estimate, Sample, across_games

TABLE = Path(__file__).parent / "results" / "students.csv"
# One command each. Budgets in one list share the teacher's states, and their minutes are the mean.
COMMANDS = (("parameters", ("1%", "0.5%")),)


def stored() -> list[dict[str, str]]:
    return list(csv.DictReader(TABLE.read_text().splitlines())) if TABLE.exists() else []


def student_path(game: str, seed: int, budget: str) -> Path:
    return KEPT.with_name("students") / f"{game}-seed{seed}-{budget.replace('% ', '-')}.safetensors"


def compress(game: str, seed: int, key: str, shares: tuple[str, ...], scratch: Path) -> None:
    source, start = KEPT / f"{game}-seed{seed}.safetensors", time.process_time()
    out = scratch / ("students" if shares[1:] else "student.safetensors")
    found = growrl.compress(source, out=out, reinforce_frames=0, **{f"target_{key}": shares})
    minutes, rows = (time.process_time() - start) / 60 / len(shares), []
    for share, result in zip(shares, found if shares[1:] else [found], strict=True):
        student, teacher = result.students[0], result.teacher
        rows.append(
            {"game": game, "seed": seed, "budget": f"{share} {key}", "shell": student.name}
            | {"round": student.round, **vars(student.size)}
            | {f"teacher_{name}": count for name, count in vars(teacher.size).items()}
            | {"return": result.student_test.mean, "sem": f"{result.student_test.sem:.2f}"}
            | {"teacher_return": result.teacher_test.mean, "minutes": f"{minutes:.1f}"}
        )
        kept = student_path(game, seed, f"{share} {key}")
        kept.parent.mkdir(exist_ok=True)
        shutil.copyfile(result.policy_path, kept)
    with TABLE.open("a") as file:
        writer = csv.DictWriter(file, rows[0], lineterminator="\n")
        if not file.tell():
            writer.writeheader()
        writer.writerows(rows)


def samples(budget: str) -> list[Sample]:
    rows = [[r for r in stored() if (r["game"], r["budget"]) == (g, budget)] for g in GAMES]
    columns = ("return", "teacher_return")
    return [
        Sample(*(np.array([float(row[key]) for row in own]) for key in columns), paired=True)
        for own in rows
    ]


def relative(budget: str) -> Estimate:
    return across_games(samples(budget))[0]


def ship(game: str) -> None:
    seed = load_policy(SHIPPED / f"{game}.safetensors").info["seed"]
    shipped = SHIPPED.parent / f"{game}-1-percent.safetensors"
    shutil.copyfile(student_path(game, seed, "1% parameters"), shipped)


def main(games: list[str]) -> None:
    for game in games or GAMES:
        for seed in SEEDS:
            for key, shares in COMMANDS:
                row = (game, str(seed), f"{shares[0]} {key}")
                if not any(tuple(each.values())[:3] == row for each in stored()):
                    with tempfile.TemporaryDirectory() as scratch:
                        compress(game, seed, key, shares, Path(scratch))
    if not games:
        for game in GAMES:
            ship(game)


if __name__ == "__main__":
    main(sys.argv[1:])
