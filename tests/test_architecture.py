from pathlib import Path

from importlinter.cli import lint_imports

import growrl

ROOT = Path(__file__).parent.parent


def test_imports_point_down_the_layers():
    assert lint_imports(config_filename=str(ROOT / "pyproject.toml"), no_cache=True) == 0


def test_every_public_name_loads():
    assert all(callable(getattr(growrl, name)) for name in growrl.__all__ if name != "runtime")
    assert callable(growrl.runtime.load_policy)
