"""What a finished run leaves: the policy, its test, the plot and the summary.

These are the keys of `summary.json`. A figure that a run was too short to have is `null`.

- `env`, `recipe`, `network`, `strategy`, `seed`, `backend`, `device`, `processor`, `versions` and
  `format` say what ran.
- `frames`, `episodes` and `validation_frames` say what was played, and `branched_at` where a branch
  left its parent.
- `start_parameters` is the size at the start. `parameters`, `macs` and `policy_bytes` are the
  policy's. The logs and the tracker's limits also count a critic and noise scales, which no policy
  has.
- `test_return_mean`, `test_return_sem` and `test_episodes` are the test of the policy file.
- `train_return_mean` is the mean of the training episodes that ended in the last tenth of the
  frames.
- `plan_complete` says whether the plan got through all its steps.
- `frames_per_second` is for training alone, from the first update on. `seconds` has the time spent
  on `training`, `validation`, `restructuring` (all that the tracker does) and `checkpoints`.
"""

import json
import platform
from importlib.metadata import version
from typing import Any

from llvmlite.binding import get_host_cpu_name
from torch import nn

from growrl import __version__, surgery
from growrl.agents.environments import dimensions
from growrl.evaluation.exporting import export_and_test
from growrl.evaluation.protocol import Protocol
from growrl.runs.assembly import Parts
from growrl.runs.checkpoints import RunCounters
from growrl.runs.folder import RunFolder
from growrl.runs.history import read_columns
from growrl.runs.plot import plot_curves
from growrl.runs.settings import Settings
from growrl.runs.toml_files import FORMAT

_LIBRARIES = ("torch", "numpy", "numba", "gymnasium", "minatar", "torch-pruning", "safetensors")


def write_results(
    settings: Settings,
    parts: Parts,
    best: nn.Module,
    frames: int,
    counters: RunCounters,
    folder: RunFolder,
) -> dict[str, Any]:
    """Export `best`, which took `frames`, test the file, and plot. Returns the summary."""
    size = surgery.size(best)
    info = {"actions": dimensions(parts.validation_env)[2], "frames": frames, "seed": settings.seed}
    policy, score = export_and_test(best, info, parts.validation_env, Protocol.of(settings))
    folder.write_result(folder.policy, policy)
    ended, returns = read_columns(folder.episodes, "frame", "return")
    seconds, late = counters.training_seconds, returns[ended > 0.9 * parts.agent.frame]
    summary = {
        "format": FORMAT,
        **settings.model_dump(
            mode="json", include={"env", "recipe", "network", "strategy", "seed"}
        ),
        "frames": frames,
        "branched_at": counters.branched_at,
        "episodes": parts.agent.episodes,
        "validation_frames": counters.validation_frames,
        "start_parameters": counters.start_parameters,
        "parameters": size.parameters,
        "macs": size.macs,
        "policy_bytes": folder.policy.stat().st_size,
        "plan_complete": parts.tracker.complete,
        "test_episodes": len(score.returns),
        "test_return_mean": score.mean,
        "test_return_sem": score.sem,
        "train_return_mean": float(late.mean()) if len(late) else None,
        "frames_per_second": counters.timed_frames / seconds if seconds else None,
        "seconds": {
            "training": seconds,
            "validation": counters.validation_seconds,
            "restructuring": counters.restructuring_seconds,
            "checkpoints": counters.checkpoint_seconds,
        },
        "backend": parts.backend,
        "device": settings.device,
        "processor": get_host_cpu_name(),
        "versions": {"growrl": __version__, "python": platform.python_version()}
        | {name: version(name) for name in _LIBRARIES},
    }
    plot_curves(folder, summary)
    folder.write_result(folder.summary, (json.dumps(summary, indent=2) + "\n").encode())
    return summary
