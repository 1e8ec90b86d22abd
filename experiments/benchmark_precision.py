"""What float16 and int8 cost in return and save in bytes, on trained policies.

Run: python experiments/benchmark_precision.py POLICY_OR_RUN_FOLDER...
"""

import statistics
import sys
import tempfile
from pathlib import Path

import growrl
from growrl.agents.names import short_name
from growrl.format.encoding import PRECISIONS
from growrl.runs.folder import policy_path
from growrl.runs.scoring import evaluate

# A rounded weight changes some action in most episodes, so 100 could not resolve 3%.
EPISODES = 500


def row(source, scratch):
    net, policy = growrl.load(source), growrl.runtime.load_policy(source)
    cells, exact = [short_name(policy.info["env"]), f"{policy.parameters:,}"], None
    for dtype in PRECISIONS:
        growrl.export(net, scratch, dtype, info=policy.info)
        result = evaluate(scratch, episodes=EPISODES)
        if exact is None:
            exact, score = result, f"{result.mean:.2f}"
        else:
            changes = [new - old for new, old in zip(result.returns, exact.returns, strict=True)]
            error = statistics.stdev(changes) / EPISODES**0.5 / abs(exact.mean)
            score = f"{result.mean / exact.mean:.1%} +/- {error:.1%}"
        cells += [score, f"{scratch.stat().st_size:,}"]
    return cells


def main(paths):
    print("| game | parameters | return | bytes | float16 keeps | bytes | int8 keeps | bytes |")
    print("| --- " * 8 + "|")
    with tempfile.TemporaryDirectory() as folder:
        for path in paths:
            cells = row(policy_path(Path(path)), Path(folder) / "policy.safetensors")
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:] or sys.exit(__doc__))
