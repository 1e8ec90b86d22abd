"""The README and the manual: their code runs, their links lead somewhere, and none is stale."""

import re
import runpy
import shlex
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import growrl
from experiments import tables
from growrl.cli import main
from tests.studies.helpers import InlineWorkers, inline

ROOT = Path(__file__).parents[1]


def test_the_example_grows_prunes_and_exports(tmp_path, monkeypatch):
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), flags=re.DOTALL)
    torch.manual_seed(0)
    states = torch.randn(64, 4)

    def train(net, target, optimizer):
        optimizer.zero_grad()
        (net(states) - 0.5 * target(states).detach() - states[:, :2]).square().mean().backward()
        optimizer.step()

    names = {
        "MyQNet": lambda: nn.Sequential(nn.Linear(4, 128), nn.ReLU(), nn.Linear(128, 2)),
        "example_input": states[:1],
        "train": train,
        "play": lambda net: (net(states).argmax(1) == states[:, :2].argmax(1)).float().tolist(),
    }
    monkeypatch.chdir(tmp_path)
    exec(code, names)
    steps = [d.step for d in names["tracker"].decisions if d.kind == "restructure"]
    assert steps[0] == "dendrites" and steps[-1] == "prune"
    assert growrl.runtime.load_policy("policy.safetensors").parameters <= 500


SMALLER = {
    "compress": "--frames 200 --steps 5 --rounds 0 --validation-episodes 2",
    "train": "--frames 300 --test-episodes 2 --validation-episodes 2",
    "export": "--episodes 2",
    "play": "--frames 5",
}
SHORTER = {"20_000, 20": "300, 10", "seeds = 5": "seeds = 1", '"100k"': "200", '"130k"': "300"}
SHORTER['results"\n'] = 'results"\nseeds = 1\nsettings.frames = 400\n'
SHORTER['"distill"],'] = '"distill"], distill_steps = 5, distill_states = 200,'


def follow(page):
    """Save a page's files and run its commands, in order and at a small size."""
    for language, block in re.findall(r"```(\w+)\n(.*?)```", page.read_text(), flags=re.DOTALL):
        for long, short in SHORTER.items():
            block = block.replace(long, short)
        if name := re.match(r"# (\w+\.(py|toml))\n", block):
            Path(name[1]).write_text(block)
            if language == "python":
                runpy.run_path(name[1])
        for line in re.findall(r"^growrl (.*)", block.replace("\\\n", ""), flags=re.MULTILINE):
            words = shlex.split(line, comments=True)
            assert main([*words, *SMALLER.get(words[0], "").split()]) == 0, line


@pytest.fixture
def clone(tmp_path, monkeypatch):
    for name in "checkpoints", "experiments":
        (tmp_path / name).symlink_to(ROOT / name)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    threads = torch.get_num_threads()
    with inline(InlineWorkers(lambda *_: None)):
        yield tmp_path
    sys.modules.pop("ideas", None)
    torch.set_num_threads(threads)


@pytest.mark.slow
def test_the_tutorial(clone):
    follow(ROOT / "docs" / "tutorial.md")
    named = re.findall(r"`(runs/\S+\.\w+)`", (ROOT / "docs" / "tutorial.md").read_text())
    assert len(named) == 4 and all((clone / path).exists() for path in named)
    assert growrl.runtime.load_policy("runs/cartpole.safetensors").parameters <= 1000
    assert "| mine | " in (clone / "runs/idea/report/report.md").read_text()
    beside = (clone / "runs/mine/report/report.md").read_text()
    assert "| mine | " in beside and "| grow | " in beside
    assert len(list(clone.glob("runs/mine/runs/*"))) == 1


@pytest.mark.slow
def test_the_readme_s_commands(clone):
    follow(ROOT / "README.md")
    assert (clone / "runs/students/budgets.png").exists()


@pytest.mark.slow
def test_the_generated_reference_is_up_to_date():
    for path, text in runpy.run_path(str(ROOT / "docs" / "generate.py"))["pages"]().items():
        assert path.read_text(encoding="utf-8") == text, "Run make docs."


@pytest.mark.slow
def test_the_tables_are_those_of_the_stored_results():
    for path, text in tables.pages().items():
        assert path.read_text(encoding="utf-8") == text, "Run make docs."


def test_each_interval_in_the_readme_stands_in_a_table_of_the_results():
    results = (ROOT / "docs/explanation/results.md").read_text(encoding="utf-8")
    quoted = re.findall(r"[\d.]+ \[[\d.]+, [\d.]+\]", (ROOT / "README.md").read_text())
    assert quoted and [each for each in quoted if f"| {each} |" not in results] == []


def test_the_returns_in_integers_are_the_stored_ones():
    rows = tables.read_csv("firmware/results/returns.csv")
    changes = [(float(row["integer"]) - float(row["float"]), row) for row in rows]
    shares = [1 + change / abs(float(row["float"])) for change, row in changes]
    page = (ROOT / "docs/explanation/speed.md").read_text(encoding="utf-8")
    assert len(rows) == 12
    assert f"twelve shipped students keep {min(shares):.1%} to {max(shares):.1%}" in page
    assert all(abs(change) < 2 * float(row["change_sem"]) for change, row in changes)


def test_the_readme_s_links_lead_somewhere():
    """Sphinx checks those of the manual."""
    page = ROOT / "README.md"
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), flags=re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
