"""C++ includes point one way. `lint-imports` checks the Python package."""

import re

import pytest

from locations import REPOSITORY

WITHOUT_TENSORS = {"base", "schema", "planner", "dataflow"}


def layers_below():
    """Maps each layer of src/CMakeLists.txt to the layers that it may include."""
    below = {}
    for name, uses in re.findall(
        r"add_layer\((\w+)(?: USES (.*))?\)", (REPOSITORY / "src/CMakeLists.txt").read_text()
    ):
        below[name] = {name}.union(*(below[used] for used in uses.split()))
    return below | {"bindings": {"bindings", *below}}


@pytest.mark.quick
def test_includes_point_down():
    below = layers_below()
    sources = [path for path in (REPOSITORY / "src").rglob("*") if path.suffix in (".h", ".cpp")]
    assert {path.relative_to(REPOSITORY / "src").parts[0] for path in sources} == below.keys()
    for path in sources:
        layer = path.relative_to(REPOSITORY / "src").parts[0]
        text = path.read_text()
        assert set(re.findall(r'#include "(\w+)/', text)) <= below[layer], path
        assert layer == "bindings" or not re.search(r"#include <.*(pybind|Python)", text), path
        assert layer not in WITHOUT_TENSORS or not re.search(r"#include <(ATen|c10|torch)", text), (
            path
        )
        assert layer in ("kernels", "bindings") or not re.search(r"is_cuda|is_cpu|kCUDA", text), (
            path
        )
