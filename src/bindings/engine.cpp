#include <torch/csrc/utils/pybind.h>

#include "algorithms/evaluate.h"
#include "algorithms/grpo.h"
#include "bindings/bindings.h"
#include "calls/devices.h"
#include "kernels/select.h"

namespace rollmesh::bindings {
namespace {

using namespace py::literals;

void bind_model(py::module_& module) {
  using calls::Devices;
  using calls::HostedModel;
  module.def("available_kernels", kernels::available, "device"_a);
  py::class_<Devices>(module, "Devices")
      .def_readonly("type", &Devices::type)
      .def_readonly("kernels", &Devices::kernels)
      .def_readonly("bfloat16_is_faster", &Devices::bfloat16_is_faster)
      .def_readonly("free_bytes", &Devices::free_bytes)
      .def_readonly("efficient_tokens", &Devices::efficient_tokens)
      .def_readonly("is_fused", &Devices::is_fused);
  module.def("open_devices", calls::open_devices, "pool"_a, "device"_a, "kernels"_a, WithoutGil());
  py::class_<model::Source>(module, "Source")
      .def(py::init<decltype(model::Source::shapes), decltype(model::Source::read)>(), "shapes"_a,
           "read"_a)
      .def_readonly("shapes", &model::Source::shapes)
      .def(
          "read",
          [](const model::Source& source, const std::string& name) { return source.read(name); },
          "name"_a, WithoutGil());
  py::class_<HostedModel>(module, "HostedModel")
      .def(py::init<control::Pool&, std::string, spec::Model, const spec::Placement&, bool, bool>(),
           "pool"_a, "name"_a, "model"_a, "placement"_a, "bfloat16"_a, "trainable"_a,
           py::keep_alive<1, 2>(), WithoutGil())
      .def("load", &HostedModel::load, "weights"_a, "version"_a, WithoutGil())
      .def("add_optimizer", &HostedModel::add_optimizer, "settings"_a, WithoutGil())
      .def("offload", &HostedModel::offload, "keep_weights"_a, WithoutGil())
      .def("weights", &HostedModel::weights, py::keep_alive<0, 1>())
      .def("moments", &HostedModel::moments, py::keep_alive<0, 1>())
      .def("load_moments", &HostedModel::load_moments, "read"_a, WithoutGil())
      .def("logits", &HostedModel::logits, "ids"_a, WithoutGil())
      .def_property_readonly("version", &HostedModel::version);
  py::class_<calls::Sampler>(module, "Sampler")
      .def(py::init<const HostedModel&, const spec::Placement&>(), "model"_a, "placement"_a,
           py::keep_alive<1, 2>(), WithoutGil())
      .def("add_tokenizer", &calls::Sampler::add_tokenizer, "tokenizer"_a, WithoutGil());
}

void bind_settings(const py::module_& module) {
  py::class_<kernels::Truncation>(module, "Truncation")
      .def(py::init<int64_t, double>(), "top_k"_a, "top_p"_a);
  py::class_<model::Distribution>(module, "Distribution")
      .def(py::init<float, kernels::Truncation, std::vector<int64_t>>(), "temperature"_a,
           "truncation"_a, "banned"_a);
  py::class_<generate::Sampling>(module, "Sampling")
      .def(py::init<int64_t, int64_t, int64_t, model::Distribution, std::vector<spec::Token>,
                    std::vector<std::string>>(),
           "seed"_a, "samples"_a, "max_new_tokens"_a, "distribution"_a, "end_ids"_a, "stops"_a);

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
  py::class_<algorithms::GrpoObjective>(module, "GrpoObjective")
      .def(py::init<train::Aggregation, double, double, double>(), "aggregation"_a, "clip_low"_a,
           "clip_high"_a, "kl"_a);
  py::class_<algorithms::Grpo>(module, "Grpo")
      .def(py::init<int64_t, int64_t, generate::Sampling, algorithms::GrpoObjective>(), "rows"_a,
           "updates"_a, "sampling"_a, "objective"_a);
  module.def("run_grpo", algorithms::run_grpo, "policy"_a, "sampler"_a, "reference"_a, "plan"_a,
             "settings"_a, "front"_a, "observe"_a, WithoutGil());
  module.def("evaluate", algorithms::evaluate, "sampler"_a, "sampling"_a, "front"_a, "observe"_a,
             WithoutGil());
}

}  // namespace

void bind_engine(py::module_& module) {
  bind_settings(module);
  bind_model(module);
  bind_algorithms(module);
}

}  // namespace rollmesh::bindings
