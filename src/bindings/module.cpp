#include "base/error.h"
#include "bindings/bindings.h"
#include "flow/executor.h"
#include "plan/fit.h"
#include "spec/family.h"
#include "spec/rollout.h"

namespace rollmesh::bindings {

using namespace py::literals;

void bind_spec(py::module_& module) {
  py::class_<spec::Model>(module, "Model")
      .def_readonly("vocabulary", &spec::Model::vocabulary)
      .def_readonly("max_positions", &spec::Model::max_positions)
      .def_readonly("scalar_head", &spec::Model::scalar_head);
  module.def("with_scalar_head", spec::with_scalar_head, "model"_a);
  module.def("with_lora", spec::with_lora, "model"_a, "rank"_a, "alpha"_a);
  module.def(
      "check_family", [](const std::string& model_type) { spec::find_family(model_type); },
      "model_type"_a);
  module.def(
      "describe",
      [](spec::Config::Values config) { return spec::describe(spec::Config(std::move(config))); },
      "config"_a);
}

void bind_rollout(const py::module_& module) {
  using spec::Group;
  using spec::Sample;
  using Tokens = std::vector<spec::Token>;
  py::class_<spec::Prompt>(module, "Prompt")
      .def(py::init<int64_t, std::vector<spec::Token>>(), "row"_a, "tokens"_a)
      .def_readonly("row", &spec::Prompt::row)
      .def_readonly("tokens", &spec::Prompt::tokens);
  py::enum_<spec::Finish>(module, "Finish")
      .value("stop", spec::Finish::stop)
      .value("length", spec::Finish::length);
  py::class_<Sample>(module, "Sample")
      .def(py::init([](Tokens tokens, std::vector<bool> mask) {
             return Sample{std::move(tokens), std::move(mask)};
           }),
           "tokens"_a, "mask"_a)
      .def("copy", [](const Sample& sample) { return sample; })
      .def_readonly("tokens", &Sample::tokens)
      .def_readwrite("mask", &Sample::mask)
      .def_readonly("log_probs", &Sample::log_probs)
      .def_readonly("versions", &Sample::versions)
      .def_readonly("finish", &Sample::finish)
      .def_readwrite("reward", &Sample::reward)
      .def_readwrite("reference_log_probs", &Sample::reference_log_probs)
      .def_readwrite("reference_sum", &Sample::reference_sum)
      .def_readonly("values", &Sample::values)
      .def_readwrite("advantages", &Sample::advantages)
      .def_readwrite("advantage", &Sample::advantage);
  py::class_<Group>(module, "Group")
      .def(py::init([](spec::Prompt prompt, std::vector<Sample> samples) {
             return Group{.prompt = std::move(prompt), .samples = std::move(samples)};
           }),
           "prompt"_a, "samples"_a)
      .def_readonly("step", &Group::step)
      .def_readonly("prompt", &Group::prompt)
      .def_readonly("samples", &Group::samples)
      .def("count_tokens", &Group::count_tokens)
      .def_property_readonly("is_spare", &Group::is_spare);
  py::class_<spec::Batch>(module, "Batch")
      .def(py::init<int64_t, std::vector<Group>>(), "step"_a, "groups"_a);
  py::class_<spec::Turn>(module, "Turn")
      .def(py::init<int64_t, int64_t, int64_t, Tokens>(), "step"_a, "row"_a, "sample"_a, "tokens"_a)
      .def_readonly("step", &spec::Turn::step)
      .def_readonly("row", &spec::Turn::row)
      .def_readonly("sample", &spec::Turn::sample)
      .def_readonly("tokens", &spec::Turn::tokens);
  py::class_<spec::Record>(module, "Record")
      .def_readonly("step", &spec::Record::step)
      .def_readonly("groups", &spec::Record::groups)
      .def_readonly("metrics", &spec::Record::metrics);
}

void bind_plan(py::module_& module) {
  using std::optional;
  py::class_<spec::Layout>(module, "Layout")
      .def_readonly("dp", &spec::Layout::dp)
      .def_readonly("pp", &spec::Layout::pp)
      .def_readonly("tp", &spec::Layout::tp)
      .def_readonly("shard_weights", &spec::Layout::shard_weights)
      .def_readonly("offload", &spec::Layout::offload)
      .def_readonly("shard_gradients", &spec::Layout::shard_gradients)
      .def_readonly("micro_batch_tokens", &spec::Layout::micro_batch_tokens)
      .def_readonly("recompute", &spec::Layout::recompute)
      .def_readonly("cache_tokens", &spec::Layout::cache_tokens);
  py::class_<spec::Placement>(module, "Placement")
      .def(py::init())
      .def_readonly("mesh", &spec::Placement::mesh)
      .def_readonly("layout", &spec::Placement::layout);
  py::class_<spec::Plan>(module, "Plan")
      .def_readonly("calls", &spec::Plan::calls)
      .def_readonly("peak_bytes", &spec::Plan::peak_bytes);
  py::class_<plan::Workload>(module, "Workload")
      .def(py::init<int64_t, int64_t, int64_t, int64_t, bool, int64_t, bool, bool>(), "rows"_a,
           "samples"_a, "prompt_tokens"_a, "completion_tokens"_a, "bfloat16"_a,
           "optimizer_moments"_a, "has_pairs"_a, "reads_entropy"_a);
  py::class_<plan::Device>(module, "Device")
      .def(py::init<int64_t, int64_t, bool>(), "free_bytes"_a, "efficient_tokens"_a, "is_fused"_a);
  py::class_<plan::Pins>(module, "Pins")
      .def(py::init<optional<std::vector<int64_t>>, optional<int64_t>, optional<int64_t>,
                    optional<int64_t>, optional<bool>, optional<bool>, optional<bool>,
                    optional<bool>, optional<int64_t>>(),
           "workers"_a = py::none(), "tp"_a = py::none(), "pp"_a = py::none(),
           "micro_batch_tokens"_a = py::none(), "recompute"_a = py::none(),
           "shard_gradients"_a = py::none(), "shard_weights"_a = py::none(),
           "offload"_a = py::none(), "cache_tokens"_a = py::none());
  py::enum_<plan::Work>(module, "Work")
      .value("generate", plan::Work::generate)
      .value("score", plan::Work::score)
      .value("train", plan::Work::train);
  py::class_<plan::Call>(module, "Call")
      .def(py::init<std::string, plan::Work, spec::Model, plan::Pins, std::string, bool, bool,
                    int64_t>(),
           "name"_a, "work"_a, "model"_a, "pins"_a, "holder"_a, "lags"_a, "is_early"_a,
           "foreign_bytes"_a);
  module.def("fit", plan::fit, "calls"_a, "workload"_a, "device"_a, "workers"_a);
}

void bind_flow(const py::module_& module) {
  py::class_<Span>(module, "Span")
      .def_readonly("name", &Span::name)
      .def_readonly("lane", &Span::lane)
      .def_readonly("start", &Span::start)
      .def_readonly("end", &Span::end);
  py::class_<Trace, std::shared_ptr<Trace>>(module, "Trace")
      .def(py::init())
      .def("now", &Trace::now)
      .def("add", py::overload_cast<std::string, int64_t, double>(&Trace::add), "name"_a, "lane"_a,
           "start"_a)
      .def("take", &Trace::take);
  py::class_<flow::Monitor>(module, "Monitor")
      .def(py::init<std::function<void()>, Trace*>(), "poll"_a, "trace"_a, py::keep_alive<1, 3>())
      .def_readonly("poll", &flow::Monitor::poll);
}

}  // namespace rollmesh::bindings

PYBIND11_MODULE(_core, module) {
  module.doc() = "Rollmesh's engine. Private: the names and meanings are those of the C++ headers.";
  const auto errors = pybind11::module_::import("rollmesh.errors");
  pybind11::register_exception<rollmesh::InputError>(module, "InputError",
                                                     errors.attr("InputError"));
  pybind11::register_exception<rollmesh::WorkerError>(module, "WorkerError",
                                                      errors.attr("WorkerError"));
  pybind11::register_exception<rollmesh::LostWorkerError>(module, "LostWorkerError",
                                                          errors.attr("LostWorkerError"));
  rollmesh::bindings::bind_spec(module);
  rollmesh::bindings::bind_rollout(module);
  rollmesh::bindings::bind_plan(module);
  rollmesh::bindings::bind_flow(module);
  rollmesh::bindings::bind_cluster(module);
  rollmesh::bindings::bind_engine(module);
}
