"""The training time of the `large-batch` recipe, over that of `fast`, each for its own frames.

    python -m experiments.speed.recipes

The two agents take turns on one core, early in their runs, and each figure is the median over the
turns. Validation is left out: it adds a tenth or so to the first, and less to the second.
"""

import statistics
import time
from contextlib import ExitStack, closing

from growrl.agents.names import GAMES
from growrl.runs.assembly import assemble, isolated_torch
from growrl.runs.recipes import resolve

WARM, TURNS, FRAMES = 20_000, 7, 3200


def ratio(game: str) -> float:
    given = {"env": game, "epsilon_start": 0.01}
    both = [resolve(given, {"recipe": recipe}) for recipe in ("large-batch", "fast")]
    with isolated_torch(both[0]), ExitStack() as stack:
        agents = [stack.enter_context(closing(assemble(settings))).agent for settings in both]

        def turn(frames: int) -> float:
            seconds = []
            for settings, agent in zip(both, agents, strict=True):
                start = time.process_time()
                agent.advance(agent.frame + frames)
                seconds.append((time.process_time() - start) * settings.frames)
            return seconds[0] / seconds[1]

        turn(WARM)
        return statistics.median(turn(FRAMES) for _ in range(TURNS))


if __name__ == "__main__":
    for game in GAMES:
        print(f"{game}: {ratio(game):.2f} times as long")
