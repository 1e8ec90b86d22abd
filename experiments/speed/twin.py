"""The time that a frame of training takes while a twin runs, against none.

    python -m experiments.speed.twin

Two agents of the `fast` recipe take turns on one core. One has widened its hidden layer, and trains
beside its twin. The other has done the same with the verdict "always". Validation is left out: with
a twin it plays twice as many episodes.
"""

import statistics
import time
from contextlib import ExitStack, closing

from growrl.runs.assembly import assemble, isolated_torch
from growrl.runs.recipes import resolve

WARM, TURNS, FRAMES = 10_000, 9, 2000
SCHEDULE = {"plan": [{"step": "widen", "layers": "hidden", "units": 8}], "growth_patience": 0}


def ratio(game: str, network: str) -> float:
    given = {"env": game, "recipe": "fast", "network": network, "epsilon_start": 0.01}
    given["schedule"] = SCHEDULE
    seconds: dict[str, list[float]] = {"twin": [], "always": []}
    with isolated_torch(resolve(given)), ExitStack() as stack:
        agents = {}
        for verdict in seconds:
            settings = resolve(given, {"schedule": {"verdict": verdict}})
            parts = stack.enter_context(closing(assemble(settings)))
            parts.agent.advance(WARM)
            with parts.agent.paused():
                parts.tracker.add_validation_score([0.0, 1.0], force=True)
            assert (parts.tracker.twin is not None) == (verdict == "twin")
            agents[verdict] = parts.agent
        for _ in range(TURNS):
            for verdict, agent in agents.items():
                start = time.process_time()
                agent.advance(agent.frame + FRAMES)
                seconds[verdict].append(time.process_time() - start)
    return statistics.median(twin / alone for twin, alone in zip(*seconds.values(), strict=True))


if __name__ == "__main__":
    for game in ("breakout", "seaquest"):
        for network in ("conv:4x16", "conv:16x128"):
            print(f"{game}, {network}: {ratio(game, network):.2f} times as long with a twin")
