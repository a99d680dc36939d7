"""Writes python/rollmesh/_core.pyi, the type stubs of the built C++ module.

It fails if a signature mentions a C++ type that the bindings have not exposed before that point.
"""

from pathlib import Path

import pybind11_stubgen

import rollmesh._engine  # noqa: F401  (it loads the libraries that the module needs)

if __name__ == "__main__":
    packages = Path(__file__).parents[1] / "python"
    pybind11_stubgen.main(["rollmesh._core", "--exit-code", f"--output-dir={packages}"])
