"""Each notebook's code, run top to bottom at a small size. They use no magics."""

import json
from pathlib import Path

import matplotlib
import pytest

ROOT = Path(__file__).parents[1]
CASES = {
    "1-wrap-your-network": ({"STEPS": 10}, "parameters choose the best action"),
    "2-read-a-study": (
        {"STUDY": ROOT / "experiments/recipes/results/cartpole-ppo"},
        "pruned: 5 seeds",
    ),
    "3-tune-and-export": ({"FRAMES": 600, "TRIALS": 2, "NETWORK": "conv:8x16"}, "int8"),
    "4-your-idea-beside-the-benchmark": (
        {
            "BENCHMARK": (ROOT / "experiments/benchmark/results").as_posix(),
            "CHANGES": "seeds = 1\nsettings = { frames = 400, schedule.distill_steps = 5 }",
        },
        "'grow'",
    ),
}


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda p: p.stem)
@pytest.mark.slow
def test_a_notebook_runs(path, tmp_path, monkeypatch, capsys):
    small, expected = CASES[path.stem]
    monkeypatch.chdir(tmp_path)
    matplotlib.use("agg")
    names = {}
    for cell in json.loads(path.read_text())["cells"]:
        if cell["cell_type"] == "code":
            exec("".join(cell["source"]), names)
        if "parameters" in cell["metadata"].get("tags", ()):
            names |= small
    assert expected in capsys.readouterr().out
