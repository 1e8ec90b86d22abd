import ast
import graphlib
from pathlib import Path

import grimp
from importlinter.cli import lint_imports

import growrl
from growrl.plugins import BUILT_IN

ROOT = Path(__file__).parent.parent


def test_imports_point_down_the_layers():
    assert lint_imports(config_filename=str(ROOT / "pyproject.toml"), no_cache=True) == 0


def test_no_modules_import_each_other_in_a_circle_not_even_for_their_types():
    graph = grimp.build_graph("growrl", cache_dir=None)
    # The root only lists the public names, which load on first use.
    modules = graph.modules - {"growrl"}
    imports = {name: graph.find_modules_directly_imported_by(name) for name in modules}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) > 100


def test_nothing_compares_a_step_with_the_name_of_a_built_in():
    found = []
    for path in (ROOT / "growrl").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Compare) and "step" in ast.unparse(node).lower():
                words = {part.value for part in ast.walk(node) if isinstance(part, ast.Constant)}
                if words & BUILT_IN["step"].keys():
                    found.append(f"{path.name}:{node.lineno}")
    assert found == []


def test_every_public_name_loads():
    assert all(callable(getattr(growrl, name)) for name in growrl.__all__ if name != "runtime")
    assert callable(growrl.runtime.load_policy)
