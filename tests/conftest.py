import os

import pytest

# One thread a process: the suite runs in parallel, and the networks are tiny.
for name in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"):
    os.environ.setdefault(name, "1")


@pytest.fixture(autouse=True)
def seeded_torch():
    """A test draws the same numbers, whichever tests ran before it in its process."""
    import torch

    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def screen_figures_only(monkeypatch):
    """Drawing each figure for a paper too would double the time of every report."""
    from growrl.studies.report import drawing  # numpy must load after the settings above

    monkeypatch.setattr(drawing, "LAYOUTS", (drawing.SCREEN,))
