#include <torch/csrc/utils/pybind.h>

#include "algorithms/evaluate.h"
#include "algorithms/grpo.h"
#include "bindings/bindings.h"
#include "kernels/select.h"

namespace rollmesh::bindings {
namespace {

using namespace py::literals;
using WithoutGil = py::call_guard<py::gil_scoped_release>;

void bind_model(py::module_& module) {
  using kernels::Kernels;
  py::class_<Kernels, std::shared_ptr<Kernels>>(module, "Kernels")
      .def(py::init([](at::Device device, const std::string& name) {
             return std::const_pointer_cast<Kernels>(kernels::select(device, name));
           }),
           "device"_a, "name"_a)
      .def_static("available", kernels::available, "device"_a)
      .def_property_readonly("name", &Kernels::name)
      .def_property_readonly("device", &Kernels::device)
      .def_property_readonly("bfloat16_is_faster", &Kernels::bfloat16_is_faster)
      .def_property_readonly("efficient_tokens", &Kernels::efficient_tokens)
      .def_property_readonly("is_fused", &Kernels::is_fused);
  py::class_<model::Source>(module, "Source")
      .def(py::init<decltype(model::Source::shapes), decltype(model::Source::read), int64_t>(),
           "shapes"_a, "read"_a, "version"_a);
  py::class_<model::Storage>(module, "Storage")
      .def(py::init<bool, bool>(), "bfloat16"_a, "trainable"_a);
  py::class_<model::Decoder>(module, "Decoder")
      .def(py::init<spec::Model, std::shared_ptr<Kernels>, const model::Source&, model::Storage>(),
           "model"_a, "kernels"_a, "source"_a, "storage"_a)
      .def_property_readonly(
          "version", [](const model::Decoder& decoder) { return decoder.weights().version(); })
      .def("tensors", [](const model::Decoder& decoder) { return decoder.weights().tensors(); });
  module.def("sequence_logits", model::sequence_logits, "decoder"_a, "ids"_a, WithoutGil());
}

void bind_settings(const py::module_& module) {
  py::class_<kernels::Truncation>(module, "Truncation")
      .def(py::init<int64_t, double>(), "top_k"_a, "top_p"_a);
  py::class_<model::Distribution>(module, "Distribution")
      .def(py::init<float, kernels::Truncation, std::vector<int64_t>>(), "temperature"_a,
           "truncation"_a, "banned"_a);
  py::class_<generate::StopText>(module, "StopText")
      .def(py::init<int64_t, decltype(generate::StopText::is_in)>(), "window"_a, "is_in"_a);
  py::class_<generate::Sampling>(module, "Sampling")
      .def(py::init<int64_t, int64_t, int64_t, model::Distribution, std::vector<spec::Token>,
                    generate::StopText>(),
           "seed"_a, "samples"_a, "max_new_tokens"_a, "distribution"_a, "end_ids"_a, "stop"_a);

  py::enum_<train::Decay>(module, "Decay")
      .value("constant", train::Decay::constant)
      .value("linear", train::Decay::linear)
      .value("cosine", train::Decay::cosine);
  py::enum_<train::Method>(module, "Method")
      .value("adamw", train::Method::adamw)
      .value("sgd", train::Method::sgd);
  py::enum_<train::Aggregation>(module, "Aggregation")
      .value("token_mean", train::Aggregation::token_mean)
      .value("seq_mean_token_mean", train::Aggregation::seq_mean_token_mean)
      .value("seq_mean_token_sum", train::Aggregation::seq_mean_token_sum);
  py::class_<train::Schedule>(module, "Schedule")
      .def(py::init<double, train::Decay, int64_t, int64_t>(), "peak"_a, "decay"_a,
           "warmup_steps"_a, "steps"_a);
  py::class_<train::Optimization>(module, "Optimization")
      .def(py::init<train::Method, train::Schedule, double, double>(), "method"_a, "schedule"_a,
           "weight_decay"_a, "max_grad_norm"_a);
}

void bind_algorithms(py::module_& module) {
  using algorithms::Front;
  py::class_<Front>(module, "Front")
      .def(py::init<decltype(Front::next_batch), decltype(Front::request_rewards),
                    decltype(Front::receive_rewards), flow::Monitor>(),
           "next_batch"_a, "request_rewards"_a, "receive_rewards"_a, "monitor"_a,
           py::keep_alive<1, 5>());
  py::class_<train::Optimizer>(module, "Optimizer")
      .def(py::init<model::Decoder&, const train::Optimization&>(), "decoder"_a, "settings"_a,
           py::keep_alive<1, 2>())
      .def("tensors", &train::Optimizer::tensors);
  py::class_<algorithms::GrpoObjective>(module, "GrpoObjective")
      .def(py::init<train::Aggregation, double, double, double>(), "aggregation"_a, "clip_low"_a,
           "clip_high"_a, "kl"_a);
  py::class_<algorithms::Grpo>(module, "Grpo")
      .def(py::init<int64_t, int64_t, generate::Sampling, algorithms::GrpoObjective>(), "rows"_a,
           "updates"_a, "sampling"_a, "objective"_a);
  module.def("run_grpo", algorithms::run_grpo, "policy"_a, "optimizer"_a, "reference"_a, "plan"_a,
             "settings"_a, "front"_a, "observe"_a, WithoutGil());
  module.def("evaluate", algorithms::evaluate, "policy"_a, "plan"_a, "sampling"_a, "front"_a,
             "observe"_a, WithoutGil());
}

}  // namespace

void bind_engine(py::module_& module) {
  bind_model(module);
  bind_settings(module);
  bind_algorithms(module);
}

}  // namespace rollmesh::bindings
