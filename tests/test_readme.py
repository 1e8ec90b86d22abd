import re
from pathlib import Path

import pytest
import torch
from torch import nn

import growrl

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


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda p: p.name
)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), flags=re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
