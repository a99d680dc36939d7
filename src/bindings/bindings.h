#pragma once

#include <pybind11/functional.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <optional>

#include "base/stopwatch.h"

// Converts `Seconds` to and from a Python float.
template <>
struct pybind11::detail::type_caster<rollmesh::Seconds> {
  PYBIND11_TYPE_CASTER(rollmesh::Seconds, const_name("float"));

  bool load(handle source, bool convert) {
    make_caster<double> number;
    if (!number.load(source, convert)) return false;
    value = rollmesh::Seconds(cast_op<double>(number));
    return true;
  }

  static handle cast(rollmesh::Seconds seconds, return_value_policy policy, handle parent) {
    return make_caster<double>::cast(seconds.count(), policy, parent);
  }
};

// Python sees the engine under its C++ names. The module's type stubs are generated from the
// signatures here, so a type must be bound before any function that mentions it.
namespace rollmesh::bindings {

namespace py = pybind11;

using WithoutGil = py::call_guard<py::gil_scoped_release>;

// A pointer argument for which Python may pass None. The stubs show a plain pointer as required.
template <class T>
using Nullable = std::optional<T*>;

// The next four functions bind types that hold no tensors, so their files need no torch header.
void bind_model_spec(py::module_& module);
void bind_rollout(py::module_& module);
void bind_planner(py::module_& module);
void bind_tracing(const py::module_& module);

void bind_cluster(py::module_& module);
void bind_kernels(py::module_& module);
void bind_engine(py::module_& module);
void bind_transformers(py::module_& module);
void bind_serve(py::module_& module);
void bind_worker_main(py::module_& module);

}  // namespace rollmesh::bindings
