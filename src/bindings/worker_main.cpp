#include <torch/csrc/utils/pybind.h>

#include "algorithms/run_worker.h"
#include "bindings/bindings.h"
#include "kernels/gpu/runtime.h"
#include "serve/external_stage.h"
#include "serve/language_stage.h"

namespace rollmesh::bindings {
namespace {

using namespace py::literals;
using calls::WorkerHooks;
// Loads a stage written in Python, and returns its main loop. The loop takes a pointer, because
// pybind11 would copy a `StageRuntime` that was passed by reference.
using OpenPythonStage =
    std::function<std::function<void(serve::StageRuntime*)>(const std::string&)>;

// Wraps a Python function so that its Python InputError is rethrown as the C++ InputError. The
// controller then reports it as the user's mistake and not as a failed worker.
template <class Result, class... Arguments>
std::function<Result(Arguments...)> keeping_input_errors(
    std::function<Result(Arguments...)> function) {
  return [function = std::move(function)](Arguments... arguments) {
    try {
      return function(arguments...);
    } catch (const py::error_already_set& error) {
      const py::gil_scoped_acquire gil;
      if (!error.matches(py::module_::import("rollmesh.errors").attr("InputError"))) throw;
      throw InputError(py::str(error.value()).cast<std::string>());
    }
  };
}

void run_python_worker(control::Worker& worker,
                       const decltype(WorkerHooks::open_device)& open_device,
                       const decltype(WorkerHooks::open_tokenizer)& open_tokenizer,
                       const decltype(WorkerHooks::open_classifier)& open_classifier,
                       const decltype(WorkerHooks::checksum_file)& checksum_file,
                       const OpenPythonStage& open_stage,
                       const decltype(WorkerHooks::open_image_encoder)& open_image_encoder,
                       const model::OpenModule& open_module) {
  const auto open = [load = keeping_input_errors(open_stage)](const std::string& description) {
    return [loop = load(description)](serve::StageRuntime& runtime) { loop(&runtime); };
  };
  const auto stage_handlers = [&](calls::WorkerState& state) {
    control::CommandHandlers handlers = serve::language_stage_handlers(state);
    handlers.merge(serve::external_stage_handlers(worker, open));
    return handlers;
  };
  const auto open_encoder =
      [load = keeping_input_errors(open_image_encoder)](const std::string& description) {
        return keeping_input_errors(load(description));
      };
  algorithms::run_worker(
      worker,
      {keeping_input_errors(open_device), open_tokenizer, keeping_input_errors(open_classifier),
       checksum_file, open_encoder, keeping_input_errors(open_module)},
      stage_handlers);
}

}  // namespace

void bind_worker_main(py::module_& module) {
  using generate::MatcherStep;
  py::class_<MatcherStep>(module, "MatcherStep")
      .def_readonly("matcher", &MatcherStep::matcher)
      .def_readonly("tokens", &MatcherStep::tokens)
      .def_readonly("grammar", &MatcherStep::grammar)
      .def_readonly("end_ids", &MatcherStep::end_ids);
  py::class_<generate::Tokenizer>(module, "WorkerTokenizer")
      .def(py::init<generate::Detokenizer, decltype(generate::Tokenizer::open_matchers)>(),
           "detokenize"_a, "open_matchers"_a);
  py::class_<calls::LocalDevice>(module, "LocalDevice")
      .def(py::init([](at::Device device, int64_t free_bytes, bool has_bfloat16,
                       const std::optional<std::shared_ptr<kernels::gpu::Runtime>>& gpu_runtime,
                       int64_t host_bytes) {
             return calls::LocalDevice{device, free_bytes, has_bfloat16,
                                       gpu_runtime.value_or(nullptr), host_bytes};
           }),
           "device"_a, "free_bytes"_a, "has_bfloat16"_a, "gpu_runtime"_a, "host_bytes"_a = 0);
  module.def("run_worker", run_python_worker, "worker"_a, "open_device"_a, "open_tokenizer"_a,
             "open_classifier"_a, "checksum_file"_a, "open_stage"_a, "open_image_encoder"_a,
             "open_module"_a, WithoutGil());
}

}  // namespace rollmesh::bindings
