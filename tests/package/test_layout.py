"""Includes and imports point one way, as docs/internals.md draws them."""

import ast
import graphlib
import importlib.util
import re

import pytest
from native_programs import CSRC, ROOT

BELOW = {
    "core": "",
    "cpu": "core",
    "cuda": "core",
    "memory": "core",
    "ops": "core cpu cuda memory",
    "timing": "core cuda",
    "budget": "core cpu cuda memory timing",
    "python": "core cpu cuda memory ops timing budget",
    "torch": "core cpu memory python",
}


def test_native_folders_include_only_what_is_below_them():
    graph = {}
    for path in filter(lambda path: path.is_file(), CSRC.glob("*/**/*")):
        folder, text = path.relative_to(CSRC).parts[0], path.read_text()
        graph[str(path.relative_to(CSRC))] = included = re.findall(r'#include "(.*)"', text)
        assert {name.partition("/")[0] for name in included} <= {folder, *BELOW[folder].split()}, path
        assert not re.search(r"#include <(torch|ATen|c10)/", text), path
        assert folder in ("python", "torch") or not re.search(r"#include <(pybind11/|Python)", text), path
    graphlib.TopologicalSorter(graph).prepare()


def imports(source):
    """From each module to those of the package that it imports, inside functions too."""
    paths = {".".join(path.relative_to(source).with_suffix("").parts): path for path in source.rglob("*.py")}
    graph = {name.removesuffix(".__init__"): set() for name in paths}
    for name, path in paths.items():
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.level:
                base = importlib.util.resolve_name(
                    "." * node.level + (node.module or ""), name.rpartition(".")[0]
                )
                for alias in node.names:
                    target = f"{base}.{alias.name}"
                    if alias.name != "_core":
                        graph[name.removesuffix(".__init__")].add(target if target in graph else base)
    return graph


def test_no_import_runs_in_a_circle():
    graphlib.TopologicalSorter(graph := imports(ROOT / "src")).prepare()
    assert "stepkit.distributed._mpi_transport" in graph["stepkit.distributed._groups"]


def test_a_circle_is_found(tmp_path):
    (tmp_path / "p").mkdir()
    (tmp_path / "p/a.py").write_text("from .b import f")
    (tmp_path / "p/b.py").write_text("def f():\n    from . import a")
    with pytest.raises(graphlib.CycleError):
        graphlib.TopologicalSorter(imports(tmp_path)).prepare()
