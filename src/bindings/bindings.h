#pragma once

#include <pybind11/functional.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

namespace rollmesh::bindings {

namespace py = pybind11;

using WithoutGil = py::call_guard<py::gil_scoped_release>;

// Plain values, which need no torch header.
void bind_spec(py::module_& module);
void bind_rollout(const py::module_& module);
void bind_plan(py::module_& module);
void bind_flow(const py::module_& module);

void bind_cluster(py::module_& module);
void bind_engine(py::module_& module);
void bind_serve(py::module_& module);

}  // namespace rollmesh::bindings
