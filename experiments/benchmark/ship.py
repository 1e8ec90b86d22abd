"""Copy each game's student of the median test return from the benchmark to checkpoints/.

    python -m experiments.benchmark.ship

It reads results/runs/, which is not committed, so run it where the sweep ran.
"""

import shutil
from pathlib import Path

from growrl.runs.folder import RunFolder
from growrl.studies.report.evidence import read_evidence

ARM = "compress 6,600"
HERE = Path(__file__).parent

if __name__ == "__main__":
    evidence = read_evidence([HERE / "results"])
    for game in evidence.games:
        runs = evidence.runs(ARM, game)
        ranked = sorted(runs, key=lambda seed: runs[seed].summary.test_return_mean)
        seed = ranked[(len(ranked) - 1) // 2]
        run = RunFolder(HERE / "results" / "runs" / str(evidence.entries[ARM, game, seed].key))
        shutil.copyfile(run.policy, HERE.parents[1] / "checkpoints" / f"{game}.safetensors")
        print(f"{game}: seed {seed}, test return {runs[seed].summary.test_return_mean:.1f}")
