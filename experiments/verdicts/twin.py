"""How often twin verdicts keep useless growth, and growth that is plainly needed, in real runs.

    python -m experiments.verdicts.twin --seeds 0 1 2    # runs what is missing

Each trial is a row of results/twin.jsonl. Set the margin on seed 100.
"""

import argparse
import json
import tempfile
from itertools import product
from pathlib import Path
from typing import Any

import growrl
from growrl.runs.folder import RunFolder
from growrl.runs.history import read_columns, read_events
from growrl.tracking.scores import History, Score
from growrl.tracking.verdicts import judge_growth

RESULTS = Path(__file__).parent / "results" / "twin.jsonl"
GAMES = ("breakout", "space_invaders", "asterix")
EVERY, TRIAL = 12_500, 12  # frames between validations, and validations in a trial
SHAM = {"step": "sham", "tries": 1000, "repeats": 1000}
WIDEN = {"step": "widen", "layers": ["hidden"], "units": 16, "tries": 1}
# The network, the step, the validation of its first try, and the validations in the run.
CASES = {
    "sham": ("conv:8x16", SHAM, 8, 164),
    "1 unit, early": ("conv:8x1", WIDEN, 12, 24),
    "2 units, early": ("conv:8x2", WIDEN, 12, 24),
    "1 unit, late": ("conv:8x1", WIDEN, 48, 60),
    "2 units, late": ("conv:8x2", WIDEN, 48, 60),
}


def trials(case: str, game: str, seed: int) -> list[dict[str, Any]]:
    """One run, with trials back to back and the same learning rate for both networks."""
    network, step, first, validations = CASES[case]

    ended: list[bool] = []

    def trigger(phase: Any) -> bool:
        taken_over = len(phase.scores) > phase.age  # the phase has the twin's scores, too
        ended.append(taken_over or phase.age >= (TRIAL if any(ended) else first))
        return ended[-1]

    schedule = growrl.Schedule(
        plan=[step],
        verdict="twin",
        trigger=trigger,
        growth_patience=0,
        lr_restart=None,
        retry_lr_factor=1,
        budget=None,
    )
    with tempfile.TemporaryDirectory() as out:
        given = {"frames": validations * EVERY, "validate_every": EVERY, "test_episodes": 2}
        growrl.train(
            env=game,
            recipe="fast",
            network=network,
            seed=seed,
            schedule=schedule,
            out=out,
            progress=False,
            **given,
        )
        events, folder = read_events(RunFolder(Path(out))), RunFolder(Path(out))
        frames, means, sems = read_columns(folder.validations, "frame", "return_mean", "return_sem")
    scores = {
        int(at): Score(mean, sem**2) for at, mean, sem in zip(frames, means, sems, strict=True)
    }
    twin = {event["frame"]: event["return_mean"] for event in events if event["kind"] == "twin"}
    rows = []
    for verdict in (event for event in events if event["kind"] in ("keep", "rollback")):
        end = verdict["frame"]
        during = range(end - (TRIAL - 1) * EVERY, end + 1, EVERY)
        before = [score for at, score in scores.items() if at < during[0]][-TRIAL:]
        levels = _level(before, schedule), _level([scores[at] for at in during], schedule)
        by_history = judge_growth(*levels, schedule.settings(schedule.plan[0]), schedule)
        rows.append(
            {"case": case, "game": game, "seed": seed, "frame": end}
            | {"kept": verdict["kind"] == "keep", "history_keeps": by_history.keep}
            | {key: round(value, 3) for key, value in verdict["details"].items()}
            | {"scores": [round(scores[at].mean, 2) for at in during]}
            | {"twin": [round(twin[at], 2) for at in during]}
        )
    return rows


def _level(scores: list[Score], schedule: growrl.Schedule) -> Any:
    """What the verdict "history" makes of a phase with these scores."""
    history = History()
    for score in scores:
        history.add(score, warmup=schedule.warmup, window=schedule.window, min_gain=0)
    return history.level(window=schedule.window, patience=schedule.patience)


def stored(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--results", type=Path, default=RESULTS)
    options = parser.parse_args()
    for seed, game, case in product(options.seeds, GAMES, CASES):
        done = {(row["case"], row["game"], row["seed"]) for row in stored(options.results)}
        if (case, game, seed) not in done:
            lines = "".join(json.dumps(row) + "\n" for row in trials(case, game, seed))
            with options.results.open("a") as file:
                file.write(lines)


if __name__ == "__main__":
    main()
