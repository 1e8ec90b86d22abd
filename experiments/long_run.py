"""Do speed and memory hold over 5M frames? A whole run of conv:4x32 on the `reference` recipe.

Prints frames per second of processor time and resident memory (Linux) every 500k frames. About
eight minutes.
"""

import resource
import tempfile
import time
from pathlib import Path

from growrl.runs import launch
from growrl.runs.observer import Observer
from growrl.runs.recipes import resolve

EVERY = 500_000


class Meter(Observer):
    def __init__(self) -> None:
        self.since = time.process_time()

    def progressed(self, frame: int, frames: int, status: str) -> None:
        if frame % EVERY == 0:
            now, pages = time.process_time(), int(Path("/proc/self/statm").read_text().split()[1])
            speed, megabytes = EVERY / (now - self.since), pages * resource.getpagesize() / 1e6
            print(f"| {frame / 1e6:.1f}M | {speed:,.0f} | {megabytes:.1f} |", flush=True)
            self.since = now


if __name__ == "__main__":
    settings = resolve({"env": "breakout", "recipe": "reference", "network": "conv:4x32"})
    print("| frames | frames/s | resident MB |\n| --- | --- | --- |")
    with tempfile.TemporaryDirectory() as folder:
        seconds = launch.start(settings, Path(folder), Meter())["seconds"]
    total = sum(seconds.values())
    print("\n" + ", ".join(f"{name} {spent / total:.2%}" for name, spent in seconds.items()))
