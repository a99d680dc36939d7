#include <pybind11/chrono.h>
#include <torch/csrc/utils/pybind.h>

#include "algorithms/evaluate.h"
#include "algorithms/offline.h"
#include "algorithms/online.h"
#include "algorithms/verbs.h"
#include "bindings/bindings.h"
#include "calls/calibrate.h"
#include "calls/devices.h"
#include "calls/scorer.h"
#include "kernels/rounding.h"
#include "kernels/select.h"
#include "model/derived.h"

namespace rollmesh::bindings {
namespace {

using namespace py::literals;

void bind_model(py::module_& module) {
  using calls::Devices;
  using calls::HostedModel;
  module.def("available_kernels", kernels::available, "device"_a);
  module.def("copy_weights", kernels::copy_weights, "to"_a, "source"_a, WithoutGil());
  py::class_<Devices>(module, "Devices")
      .def_readonly("type", &Devices::type)
      .def_readonly("kernels", &Devices::kernels)
      .def_readonly("bfloat16_is_faster", &Devices::bfloat16_is_faster)
      .def_readonly("free_bytes", &Devices::free_bytes)
      .def_readonly("efficient_tokens", &Devices::efficient_tokens)
      .def_readonly("is_fused", &Devices::is_fused)
      .def_readonly("is_exact", &Devices::is_exact)
      .def_readonly("host_bytes", &Devices::host_bytes);
  module.def("open_devices", calls::open_devices, "group"_a, "device"_a, "kernels"_a, WithoutGil());
  module.def("calibrate", calls::calibrate, "pool"_a, "bfloat16"_a, WithoutGil());
  py::class_<model::Source>(module, "Source")
      .def(py::init<decltype(model::Source::shapes), decltype(model::Source::read)>(), "shapes"_a,
           "read"_a)
      .def_readonly("shapes", &model::Source::shapes)
      .def(
          "read",
          [](const model::Source& source, const std::string& name) { return source.read(name); },
          "name"_a, WithoutGil());
  module.def("add_scalar_head", model::add_scalar_head, "model"_a, "source"_a);
  module.def("draw_adapters", model::draw_adapters, "model"_a, "base"_a, "seed"_a);
  module.def("merge_adapters", model::merge_adapters, "model"_a, "base"_a, "adapters"_a,
             py::keep_alive<0, 3>());
  py::class_<HostedModel>(module, "HostedModel")
      .def(py::init<control::Pool&, std::string, spec::Model, const spec::Placement&, bool, bool,
                    const HostedModel*>(),
           "pool"_a, "name"_a, "model"_a, "placement"_a, "bfloat16"_a, "trainable"_a,
           "base"_a = nullptr, py::keep_alive<1, 2>(), py::keep_alive<1, 8>(), WithoutGil())
      .def("load", &HostedModel::load, "weights"_a, "version"_a, WithoutGil())
      .def("add_optimizer", &HostedModel::add_optimizer, "settings"_a, WithoutGil())
      .def("offload", &HostedModel::offload, "keep_weights"_a, WithoutGil())
      .def("restore", &HostedModel::restore, WithoutGil())
      .def("unload", &HostedModel::unload, WithoutGil())
      .def("weights", &HostedModel::weights, py::keep_alive<0, 1>())
      .def("moments", &HostedModel::moments, py::keep_alive<0, 1>())
      .def("load_moments", &HostedModel::load_moments, "read"_a, WithoutGil())
      .def("logits", &HostedModel::logits, "ids"_a, WithoutGil())
      .def_property_readonly("version", &HostedModel::version);
  py::class_<calls::Mirror>(module, "Mirror")
      .def(py::init<const HostedModel&, const std::string&, const spec::Placement&, bool>(),
           "model"_a, "call"_a, "placement"_a, "lags"_a = false, py::keep_alive<1, 2>(),
           WithoutGil())
      .def("add_tokenizer", &calls::Mirror::add_tokenizer, "tokenizer"_a, WithoutGil())
      .def("release", &calls::Mirror::release, WithoutGil())
      .def("weights", &calls::Mirror::weights, py::keep_alive<0, 1>())
      .def("load", &calls::Mirror::load, "weights"_a, "version"_a, WithoutGil())
      .def_property_readonly("version", &calls::Mirror::version);
  py::class_<calls::Scoring>(module, "Scoring")
      .def("poll", &calls::Scoring::poll, "timeout"_a, WithoutGil());
  py::class_<calls::Scorer>(module, "Scorer")
      .def(py::init<const calls::Mirror&, const model::Distribution&>(), "mirror"_a,
           "distribution"_a, py::keep_alive<1, 2>())
      .def(py::init<control::Pool&, const std::string&, const spec::Placement&>(), "pool"_a,
           "classifier"_a, "placement"_a, py::keep_alive<1, 2>(), WithoutGil())
      .def("submit", &calls::Scorer::submit, "group"_a, WithoutGil());
}

void bind_settings(const py::module_& module) {
  py::class_<kernels::Truncation>(module, "Truncation")
      .def(py::init<int64_t, double>(), "top_k"_a, "top_p"_a);
  py::class_<model::Distribution>(module, "Distribution")
      .def(py::init())
      .def(py::init<float, kernels::Truncation, std::vector<int64_t>>(), "temperature"_a,
           "truncation"_a, "banned"_a);
  py::class_<generate::Sampling>(module, "Sampling")
      .def(py::init<int64_t, int64_t, int64_t, model::Distribution, std::vector<spec::Token>,
                    std::vector<std::string>, bool>(),
           "seed"_a, "samples"_a, "max_new_tokens"_a, "distribution"_a, "end_ids"_a, "stops"_a,
           "has_turns"_a);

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

void bind_objectives(const py::module_& module) {
  using namespace algorithms;
  py::enum_<Divergence>(module, "Divergence")
      .value("k1", Divergence::k1)
      .value("k2", Divergence::k2)
      .value("k3", Divergence::k3)
      .value("k3_weighted", Divergence::k3_weighted)
      .value("k3_clamped", Divergence::k3_clamped);
  py::enum_<LossKind>(module, "LossKind")
      .value("clipped", LossKind::clipped)
      .value("gspo", LossKind::gspo)
      .value("cispo", LossKind::cispo)
      .value("likelihood", LossKind::likelihood)
      .value("weighted", LossKind::weighted)
      .value("sigmoid", LossKind::sigmoid)
      .value("ipo", LossKind::ipo)
      .value("ranking", LossKind::ranking);
  py::class_<Objective>(module, "Objective")
      .def(py::init<LossKind, train::Aggregation, double, double, double, double, double, double,
                    Divergence, double, double>(),
           "kind"_a, "aggregation"_a, "scale"_a, "clip_low"_a, "clip_high"_a, "clip_dual"_a,
           "max_weight"_a, "kl"_a, "divergence"_a, "entropy"_a, "beta"_a);
  py::enum_<Baseline>(module, "Baseline")
      .value("group", Baseline::group)
      .value("leave_one_out", Baseline::leave_one_out)
      .value("none", Baseline::none)
      .value("critic", Baseline::critic);
  py::enum_<Scale>(module, "Scale")
      .value("group", Scale::group)
      .value("batch", Scale::batch)
      .value("none", Scale::none);
  py::class_<Range>(module, "Range").def(py::init<int64_t, int64_t>(), "first"_a, "size"_a);
  py::class_<Estimator>(module, "Estimator")
      .def(py::init<Baseline, Scale, double, double, double, double, Divergence, Range, double>(),
           "baseline"_a, "scale"_a, "epsilon"_a, "gamma"_a, "gae_lambda"_a, "kl"_a, "divergence"_a,
           "overlong"_a, "overlong_penalty"_a);
  py::class_<train::Sums>(module, "Sums")
      .def_readonly("loss", &train::Sums::loss)
      .def_readonly("denominator", &train::Sums::denominator)
      .def_readonly("marks", &train::Sums::marks)
      .def_readonly("true_marks", &train::Sums::true_marks);
}

// The metrics, and the `old_log_probs` of each sample of `groups` and then of `waiting`.
std::pair<spec::Metrics, spec::Scores> train_and_score(calls::HostedModel& model,
                                                       const model::Distribution& distribution,
                                                       const algorithms::Objective& objective,
                                                       std::vector<spec::Group> groups,
                                                       std::vector<spec::Group> waiting,
                                                       int64_t step, const Check& check) {
  spec::Metrics metrics = algorithms::verbs::train_and_score(model, distribution, objective, groups,
                                                             waiting, step, check);
  spec::Scores scores;
  for (const std::vector<spec::Group>* batch : {&groups, &waiting}) {
    for (const spec::Group& group : *batch) {
      for (const spec::Sample& sample : group.samples) scores.push_back(sample.old_log_probs);
    }
  }
  return {std::move(metrics), std::move(scores)};
}

void bind_algorithms(py::module_& module) {
  using namespace algorithms;
  using calls::HostedModel;
  using calls::Mirror;
  py::class_<Front>(module, "Front")
      .def(py::init<decltype(Front::next_batch), flow::Monitor>(), "next_batch"_a, "monitor"_a,
           py::keep_alive<1, 3>())
      .def_readwrite("request_rewards", &Front::request_rewards)
      .def_readwrite("receive_rewards", &Front::receive_rewards)
      .def_readwrite("request_reply", &Front::request_reply)
      .def_readwrite("receive_reply", &Front::receive_reply);
  py::class_<Online>(module, "Online")
      .def(py::init<Range, int64_t, int64_t, generate::Sampling, Estimator, Objective, double, bool,
                    int64_t, int64_t>(),
           "steps"_a, "rows"_a, "updates"_a, "sampling"_a, "estimator"_a, "objective"_a,
           "value_clip"_a, "streams"_a, "max_staleness"_a, "resample"_a);
  py::class_<OnlineModels>(module, "OnlineModels")
      .def(py::init<HostedModel*, Mirror*, Mirror*, HostedModel*, Mirror*>(), "policy"_a,
           "sampler"_a, "reference"_a, "critic"_a, "values"_a);
  module.def("run_online", run_online, "models"_a, "settings"_a, "front"_a, "observe"_a,
             WithoutGil());
  module.def("run_offline", run_offline, "model"_a, "objective"_a, "updates"_a, "front"_a,
             "observe"_a, WithoutGil());
  module.def("evaluate", evaluate, "sampler"_a, "sampling"_a, "front"_a, "observe"_a, WithoutGil());
  module.def("measure_losses", measure_losses, "mirror"_a, "objective"_a, "groups"_a, "check"_a,
             WithoutGil());
  module.def("sample", verbs::sample, "sampler"_a, "sampling"_a, "batch"_a, "check"_a,
             WithoutGil());
  module.def("score", verbs::score, "mirror"_a, "distribution"_a, "groups"_a, "check"_a,
             WithoutGil());
  module.def("train", verbs::train, "model"_a, "distribution"_a, "objective"_a, "groups"_a,
             "step"_a, "check"_a, WithoutGil());
  module.def("train_and_score", train_and_score, "model"_a, "distribution"_a, "objective"_a,
             "groups"_a, "waiting"_a, "step"_a, "check"_a, WithoutGil());
}

}  // namespace

void bind_engine(py::module_& module) {
  bind_settings(module);
  bind_model(module);
  bind_objectives(module);
  bind_algorithms(module);
}

}  // namespace rollmesh::bindings
