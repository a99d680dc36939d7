"""Includes and imports point one way."""

import ast
import graphlib
import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
WITHOUT_TENSORS = {"base", "spec", "plan", "flow"}


def layers_below():
    """Each layer of src/CMakeLists.txt, with those that it may include."""
    below = {}
    for name, uses in re.findall(
        r"add_layer\((\w+)(?: USES (.*))?\)", (ROOT / "src/CMakeLists.txt").read_text()
    ):
        below[name] = {name}.union(*(below[used] for used in uses.split()))
    return below | {"bindings": {"bindings", *below}}


def test_includes_point_down():
    below = layers_below()
    sources = [path for path in (ROOT / "src").rglob("*") if path.suffix in (".h", ".cpp")]
    assert {path.relative_to(ROOT / "src").parts[0] for path in sources} == below.keys()
    for path in sources:
        layer = path.relative_to(ROOT / "src").parts[0]
        text = path.read_text()
        assert set(re.findall(r'#include "(\w+)/', text)) <= below[layer], path
        assert layer == "bindings" or not re.search(r"#include <.*(pybind|Python)", text), path
        assert layer not in WITHOUT_TENSORS or not re.search(r"#include <(ATen|c10|torch)", text), (
            path
        )
        assert layer in ("kernels", "bindings") or not re.search(r"is_cuda|is_cpu|kCUDA", text), (
            path
        )


def test_imports_have_no_cycle():
    imports = {
        ".".join(path.relative_to(ROOT / "python").with_suffix("").parts): {
            node.module
            for node in ast.walk(ast.parse(path.read_text()))
            if isinstance(node, ast.ImportFrom)
        }
        for path in (ROOT / "python/rollmesh").rglob("*.py")
    }
    order = list(graphlib.TopologicalSorter(imports).static_order())
    assert order.index("rollmesh._engine") < order.index("rollmesh.trainer.training_loop")
