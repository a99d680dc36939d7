#include <torch/csrc/utils/pybind.h>

#include "algorithms/evaluate.h"
#include "algorithms/offline.h"
#include "algorithms/online.h"
#include "algorithms/primitives.h"
#include "bindings/bindings.h"
#include "calls/calibrate.h"
#include "calls/devices.h"
#include "calls/file_checksums.h"
#include "calls/image_encoder.h"
#include "calls/save_tensors.h"
#include "calls/scorer.h"
#include "model/weights/carried_tensors.h"
#include "model/weights/derived_weights.h"
#include "model/weights/quantized_tensors.h"
#include "model/weights/rounded_weights.h"
#include "model/weights/tensor_file.h"

namespace rollmesh::bindings {
namespace {

using namespace py::literals;

// Runs Python's signal handlers, so that Ctrl-C can end a long wait for files.
void check_signals() {
  const py::gil_scoped_acquire gil;
  if (PyErr_CheckSignals() != 0) throw py::error_already_set();
}

// Raises a FileError as an OSError that has its number and its file.
void translate_file_error(std::exception_ptr pending) {  // NOLINT(*-unnecessary-value-param)
  try {
    if (pending) std::rethrow_exception(pending);
  } catch (const FileError& error) {
    errno = error.code().value();
    PyErr_SetFromErrnoWithFilename(PyExc_OSError, error.path1().c_str());
  }
}

void bind_tensor_files(py::module_& module) {
  using model::StateDict;
  py::register_exception<model::DamagedFileError>(module, "DamagedFileError",
                                                  module.attr("InputError"));
  py::register_local_exception_translator(translate_file_error);
  py::class_<StateDict>(module, "StateDict")
      .def(py::init<decltype(StateDict::shapes), decltype(StateDict::read)>(), "shapes"_a, "read"_a)
      .def_readonly("shapes", &StateDict::shapes)
      .def_readwrite("saved_dtypes", &StateDict::saved_dtypes)
      .def(
          "read",
          [](const StateDict& source, const std::string& name) { return source.read(name); },
          "name"_a, WithoutGil());
  module.def("overlay", model::overlay, "base"_a, "overrides"_a, py::keep_alive<0, 1>(),
             py::keep_alive<0, 2>());
  module.def("rename_tensors", model::rename_tensors, "tensors"_a, "names"_a,
             py::keep_alive<0, 1>());
  module.def("carry_tensors", model::carry_tensors, "source"_a, "names"_a);
  module.def("add_carried_tensors", model::add_carried_tensors, "model"_a, "source"_a, "weights"_a,
             py::keep_alive<0, 3>());
  module.def("dequantize_fp8", model::dequantize_fp8, "stored"_a, "block_rows"_a,
             "block_columns"_a);
  module.def("dequantize_mxfp4", model::dequantize_mxfp4, "stored"_a);
  py::class_<model::BlockRounding>(module, "QuantizedWeight")
      .def_readonly("format", &model::BlockRounding::format)
      .def_readonly("transposed", &model::BlockRounding::transposed);
  module.def("list_quantized", model::list_quantized, "model"_a, "stored"_a);
  module.def("round_weights", model::round_weights, "model"_a, "weights"_a, py::keep_alive<0, 2>());
  module.def("add_scalar_head", model::add_scalar_head, "model"_a, "source"_a);
  module.def("init_adapters", model::init_adapters, "model"_a, "base"_a, "seed"_a);
  module.def("merge_adapters", model::merge_adapters, "model"_a, "base"_a, "adapters"_a,
             py::keep_alive<0, 3>());
  module.def(
      "open_tensor_files",
      [](const std::vector<std::string>& paths, bool keep_open) {
        return model::open_tensor_files({paths.begin(), paths.end()}, keep_open);
      },
      "paths"_a, "keep_open"_a = false, WithoutGil());
  py::class_<calls::SavedFiles>(module, "SavedFiles")
      .def_readonly("checksums", &calls::SavedFiles::checksums)
      .def_readonly("has_overflowed", &calls::SavedFiles::has_overflowed);
  module.def(
      "save_tensors",
      [](const StateDict& tensors, const std::map<std::string, std::vector<std::string>>& files,
         at::ScalarType dtype, Nullable<const control::WorkerGroup> writers) {
        return calls::save_tensors(tensors, files, dtype, writers.value_or(nullptr), check_signals);
      },
      "tensors"_a, "files"_a, "dtype"_a, "writers"_a, WithoutGil());
  module.def(
      "checksum_files",
      [](control::WorkerPool& pool, const std::vector<std::string>& paths) {
        return calls::checksum_files(pool, paths, check_signals);
      },
      "pool"_a, "paths"_a, WithoutGil());
}

void bind_model(py::module_& module) {
  using calls::DeviceCapabilities;
  using calls::DistributedModel;
  py::class_<DeviceCapabilities>(module, "DeviceCapabilities")
      .def_readonly("type", &DeviceCapabilities::type)
      .def_readonly("kernels", &DeviceCapabilities::kernels)
      .def_readonly("bfloat16_is_faster", &DeviceCapabilities::bfloat16_is_faster)
      .def_readonly("free_bytes", &DeviceCapabilities::free_bytes)
      .def_readonly("efficient_tokens", &DeviceCapabilities::efficient_tokens)
      .def_readonly("head_chunk_tokens", &DeviceCapabilities::head_chunk_tokens)
      .def_readonly("head_chunks", &DeviceCapabilities::head_chunks)
      .def_readonly("is_fused", &DeviceCapabilities::is_fused)
      .def_readonly("is_exact", &DeviceCapabilities::is_exact)
      .def_readonly("host_bytes", &DeviceCapabilities::host_bytes)
      .def_readonly("threads", &DeviceCapabilities::threads)
      .def_readonly("attention_panel", &DeviceCapabilities::attention_panel)
      .def_readonly("warning", &DeviceCapabilities::warning);
  module.def("open_devices", calls::open_devices, "group"_a, "device"_a, "kernels"_a, WithoutGil());
  module.def("calibrate", calls::calibrate, "pool"_a, "bfloat16"_a, WithoutGil());
  py::class_<DistributedModel>(module, "DistributedModel")
      .def(py::init([](control::WorkerPool& pool, std::string name, schema::ModelSpec spec,
                       const schema::Placement& placement, bool bfloat16, bool trainable,
                       Nullable<const DistributedModel> base) {
             const py::gil_scoped_release without_gil;
             return std::make_unique<DistributedModel>(pool, std::move(name), std::move(spec),
                                                       placement, bfloat16, trainable,
                                                       base.value_or(nullptr));
           }),
           "pool"_a, "name"_a, "model"_a, "placement"_a, "bfloat16"_a, "trainable"_a,
           "base"_a = py::none(), py::keep_alive<1, 2>(), py::keep_alive<1, 8>())
      .def(
          "load",
          [](DistributedModel& self, const model::StateDict& weights, int64_t version) {
            return self.load(weights, version, check_signals);
          },
          "weights"_a, "version"_a, WithoutGil())
      .def("add_optimizer", &DistributedModel::add_optimizer, "settings"_a, WithoutGil())
      .def("offload", &DistributedModel::offload, "keep_weights"_a, WithoutGil())
      .def("restore", &DistributedModel::restore, WithoutGil())
      .def("unload", &DistributedModel::unload, WithoutGil())
      .def("weights", &DistributedModel::weights, py::keep_alive<0, 1>())
      .def("moments", &DistributedModel::moments, py::keep_alive<0, 1>())
      .def(
          "load_moments",
          [](const DistributedModel& self, const model::StateDict& stored) {
            self.load_moments(stored, check_signals);
          },
          "stored"_a, WithoutGil())
      .def("logits", &DistributedModel::logits, "ids"_a, WithoutGil())
      .def_property_readonly("group", &DistributedModel::group)
      .def_property_readonly("version", &DistributedModel::version);
  py::class_<calls::WeightReplica>(module, "WeightReplica")
      .def(py::init<const DistributedModel&, const std::string&, const schema::Placement&, bool>(),
           "model"_a, "call"_a, "placement"_a, "may_be_stale"_a = false, py::keep_alive<1, 2>(),
           WithoutGil())
      .def("add_tokenizer", &calls::WeightReplica::add_tokenizer, "tokenizer"_a, WithoutGil())
      .def("release", &calls::WeightReplica::release, WithoutGil())
      .def("unload", &calls::WeightReplica::unload, WithoutGil())
      .def("weights", &calls::WeightReplica::weights, py::keep_alive<0, 1>())
      .def(
          "load",
          [](calls::WeightReplica& self, const model::StateDict& weights, int64_t version) {
            self.load(weights, version, check_signals);
          },
          "weights"_a, "version"_a, WithoutGil())
      .def_property_readonly("group", &calls::WeightReplica::group)
      .def_property_readonly("version", &calls::WeightReplica::version);
  py::class_<calls::PendingScores>(module, "PendingScores")
      .def("poll", &calls::PendingScores::poll, "timeout"_a, WithoutGil());
  py::class_<calls::Scorer>(module, "Scorer")
      .def(py::init<const calls::WeightReplica&, const model::Distribution&, bool>(), "replica"_a,
           "distribution"_a, "gathers"_a, py::keep_alive<1, 2>())
      .def(py::init<control::WorkerPool&, const std::string&, const schema::Placement&>(), "pool"_a,
           "classifier"_a, "placement"_a, py::keep_alive<1, 2>(), WithoutGil())
      .def("submit", &calls::Scorer::submit, "group"_a, WithoutGil());
}

void bind_image_encoder(const py::module_& module) {
  using calls::ImageEncoder;
  using Groups = std::vector<schema::Group>;
  py::class_<ImageEncoder, std::shared_ptr<ImageEncoder>>(module, "ImageEncoder")
      .def(py::init([](control::WorkerPool& pool, const std::vector<int64_t>& ranks,
                       const std::string& description, int64_t kept_bytes) {
             const py::gil_scoped_release without_gil;
             return std::make_shared<ImageEncoder>(pool, ranks, description, kept_bytes);
           }),
           "pool"_a, "ranks"_a, "description"_a, "kept_bytes"_a, py::keep_alive<1, 2>())
      .def(
          "encode",
          [](ImageEncoder& self, Groups groups, const calls::ImageFiles& files) {
            self.encode(groups, files, check_signals);
            return groups;
          },
          "groups"_a, "files"_a, WithoutGil())
      .def(
          "make_batch",
          [](std::shared_ptr<ImageEncoder> self, int64_t step, Groups groups,
             calls::ImageFiles files) {
            return schema::Batch{
                step, std::move(groups),
                [self = std::move(self), files = std::move(files)](
                    Groups& own, const CancelCheck& check) { self->encode(own, files, check); }};
          },
          "step"_a, "groups"_a, "files"_a)
      .def_property_readonly("runs", &ImageEncoder::runs);
}

void bind_settings(const py::module_& module) {
  py::class_<kernels::Truncation>(module, "Truncation")
      .def(py::init<int64_t, double>(), "top_k"_a, "top_p"_a);
  py::class_<model::Distribution>(module, "Distribution")
      .def(py::init())
      .def(py::init<float, kernels::Truncation, std::vector<int64_t>, float>(), "temperature"_a,
           "truncation"_a, "banned"_a, "min_p"_a = 0);
  py::class_<generate::SamplingParams>(module, "SamplingParams")
      .def(py::init<int64_t, int64_t, int64_t, model::Distribution, std::vector<schema::TokenId>,
                    std::vector<std::string>, bool, std::string>(),
           "seed"_a, "samples"_a, "max_new_tokens"_a, "distribution"_a, "end_ids"_a, "stops"_a,
           "has_turns"_a, "grammar"_a);

  py::enum_<train::LrDecay>(module, "LrDecay")
      .value("constant", train::LrDecay::constant)
      .value("linear", train::LrDecay::linear)
      .value("cosine", train::LrDecay::cosine);
  py::enum_<train::OptimizerKind>(module, "OptimizerKind")
      .value("adamw", train::OptimizerKind::adamw)
      .value("sgd", train::OptimizerKind::sgd);
  py::enum_<train::Aggregation>(module, "Aggregation")
      .value("token_mean", train::Aggregation::token_mean)
      .value("seq_mean_token_mean", train::Aggregation::seq_mean_token_mean)
      .value("seq_mean_token_sum", train::Aggregation::seq_mean_token_sum);
  py::class_<train::LrSchedule>(module, "LrSchedule")
      .def(py::init<double, train::LrDecay, int64_t, int64_t, double, bool, bool>(), "peak"_a,
           "decay"_a, "warmup_steps"_a, "steps"_a, "least_share"_a = 0, "starts_at_zero"_a = false,
           "counts_updates"_a = false)
      .def("rate", &train::LrSchedule::rate, "step"_a);
  py::class_<train::OptimizerConfig>(module, "OptimizerConfig")
      .def(py::init<train::OptimizerKind, train::LrSchedule, double, double, double, double, double,
                    bool>(),
           "method"_a, "schedule"_a, "weight_decay"_a, "max_grad_norm"_a, "beta1"_a, "beta2"_a,
           "epsilon"_a, "decays_norms_and_biases"_a)
      .def_readonly("schedule", &train::OptimizerConfig::schedule);
  py::class_<calls::UpdateSchedule>(module, "UpdateSchedule")
      .def(py::init<int64_t, int64_t, bool>(), "mini_batches"_a, "iterations"_a, "splits_groups"_a);
}

void bind_objectives(const py::module_& module) {
  using namespace algorithms;
  py::enum_<KlEstimator>(module, "KlEstimator")
      .value("k1", KlEstimator::k1)
      .value("k2", KlEstimator::k2)
      .value("k3", KlEstimator::k3)
      .value("k3_weighted", KlEstimator::k3_weighted)
      .value("k3_clamped", KlEstimator::k3_clamped);
  py::enum_<LossKind>(module, "LossKind")
      .value("clipped", LossKind::clipped)
      .value("gspo", LossKind::gspo)
      .value("cispo", LossKind::cispo)
      .value("sequence", LossKind::sequence)
      .value("sapo", LossKind::sapo)
      .value("likelihood", LossKind::likelihood)
      .value("dft", LossKind::dft)
      .value("weighted", LossKind::weighted)
      .value("preference", LossKind::preference)
      .value("ranking", LossKind::ranking);
  py::enum_<PairTerm>(module, "PairTerm")
      .value("sigmoid", PairTerm::sigmoid)
      .value("sigmoid_norm", PairTerm::sigmoid_norm)
      .value("hinge", PairTerm::hinge)
      .value("ipo", PairTerm::ipo)
      .value("robust", PairTerm::robust)
      .value("exo_pair", PairTerm::exo_pair)
      .value("nca_pair", PairTerm::nca_pair)
      .value("bco_pair", PairTerm::bco_pair)
      .value("sppo_hard", PairTerm::sppo_hard)
      .value("apo_zero", PairTerm::apo_zero)
      .value("apo_down", PairTerm::apo_down)
      .value("discopop", PairTerm::discopop)
      .value("sft", PairTerm::sft)
      .value("center", PairTerm::center);
  py::enum_<model::DivergenceKind>(module, "DivergenceKind")
      .value("reverse_kl", model::DivergenceKind::reverse_kl)
      .value("forward_kl", model::DivergenceKind::forward_kl)
      .value("jensen_shannon", model::DivergenceKind::jensen_shannon);
  py::class_<model::Divergence>(module, "Divergence")
      .def(py::init<model::DivergenceKind, double>(), "kind"_a, "teacher_share"_a);
  py::class_<LossConfig>(module, "LossConfig")
      .def(py::init<LossKind, train::Aggregation, double, double, double, double, double, double,
                    KlEstimator, double, double, double, bool, double, double, double,
                    model::Divergence, decltype(LossConfig::terms), double, double, bool>(),
           "kind"_a, "aggregation"_a, "scale"_a, "clip_low"_a, "clip_high"_a, "clip_dual"_a,
           "max_weight"_a, "kl"_a, "kl_estimator"_a, "entropy"_a, "beta"_a, "balancing"_a,
           "masks_cut_off"_a, "sapo_positive"_a, "sapo_negative"_a, "distillation"_a,
           "divergence"_a, "terms"_a, "label_smoothing"_a, "discopop_tau"_a,
           "has_other_reference"_a);
  py::enum_<Baseline>(module, "Baseline")
      .value("group", Baseline::group)
      .value("leave_one_out", Baseline::leave_one_out)
      .value("none", Baseline::none)
      .value("critic", Baseline::critic);
  py::enum_<AdvantageScale>(module, "AdvantageScale")
      .value("group", AdvantageScale::group)
      .value("batch", AdvantageScale::batch)
      .value("batch_rewards", AdvantageScale::batch_rewards)
      .value("batch_samples", AdvantageScale::batch_samples)
      .value("none", AdvantageScale::none);
  py::class_<Range>(module, "Range").def(py::init<int64_t, int64_t>(), "first"_a, "size"_a);
  py::class_<AdvantageConfig>(module, "AdvantageConfig")
      .def(py::init<Baseline, AdvantageScale, double, double, double, double, KlEstimator, Range,
                    double, double, double>(),
           "baseline"_a, "scale"_a, "epsilon"_a, "gamma"_a, "gae_lambda"_a, "kl"_a,
           "kl_estimator"_a, "overlong"_a, "overlong_penalty"_a, "min_reward"_a, "max_reward"_a);
  py::class_<GroupLoss>(module, "GroupLoss")
      .def_readonly("loss", &GroupLoss::loss)
      .def_readonly("denominator", &GroupLoss::denominator)
      .def_readonly("metrics", &GroupLoss::metrics)
      .def_readonly("metric_count", &GroupLoss::metric_count);
}

// Wraps `primitives::train_and_score`, whose changes to its arguments Python would not see. Returns
// the metrics, and the `old_log_probs` of each sample of `groups` and then of `waiting`.
std::pair<schema::Metrics, schema::Scores> train_and_score(calls::DistributedModel& model,
                                                           const model::Distribution& distribution,
                                                           const algorithms::LossConfig& objective,
                                                           std::vector<schema::Group> groups,
                                                           std::vector<schema::Group> waiting,
                                                           int64_t step, const CancelCheck& check) {
  schema::Metrics metrics = algorithms::primitives::train_and_score(model, distribution, objective,
                                                                    groups, waiting, step, check);
  schema::Scores scores;
  for (const std::vector<schema::Group>* batch : {&groups, &waiting}) {
    for (const schema::Group& group : *batch) {
      for (const schema::Sample& sample : group.samples) scores.push_back(sample.old_log_probs);
    }
  }
  return {std::move(metrics), std::move(scores)};
}

void bind_algorithms(py::module_& module) {
  using namespace algorithms;
  using calls::DistributedModel;
  using calls::WeightReplica;
  py::class_<RunCallbacks>(module, "RunCallbacks")
      .def(py::init<decltype(RunCallbacks::next_batch), dataflow::ExecutionHooks>(), "next_batch"_a,
           "hooks"_a, py::keep_alive<1, 3>())
      .def_readwrite("request_rewards", &RunCallbacks::request_rewards)
      .def_readwrite("receive_rewards", &RunCallbacks::receive_rewards)
      .def_readwrite("request_reply", &RunCallbacks::request_reply)
      .def_readwrite("receive_reply", &RunCallbacks::receive_reply)
      .def_readwrite("receive_group", &RunCallbacks::receive_group);
  py::class_<OnlineConfig>(module, "OnlineConfig")
      .def(py::init<Range, int64_t, calls::UpdateSchedule, generate::SamplingParams,
                    AdvantageConfig, LossConfig, double, bool, int64_t, int64_t>(),
           "steps"_a, "rows"_a, "updates"_a, "sampling"_a, "advantage"_a, "loss"_a, "value_clip"_a,
           "streams"_a, "max_staleness"_a, "resample"_a);
  py::class_<Teacher>(module, "Teacher")
      .def(py::init<WeightReplica*, const DistributedModel*>(), "body"_a, "head"_a,
           py::keep_alive<1, 2>(), py::keep_alive<1, 3>());
  py::class_<OnlineModels>(module, "OnlineModels")
      .def(py::init([](DistributedModel* policy, WeightReplica* sampler,
                       Nullable<WeightReplica> reference, Nullable<DistributedModel> critic,
                       Nullable<WeightReplica> values, std::optional<Teacher> teacher) {
             return OnlineModels{policy,
                                 sampler,
                                 reference.value_or(nullptr),
                                 critic.value_or(nullptr),
                                 values.value_or(nullptr),
                                 teacher};
           }),
           "policy"_a, "sampler"_a, "reference"_a, "critic"_a, "values"_a, "teacher"_a);
  module.def("run_online", run_online, "models"_a, "settings"_a, "callbacks"_a, "observe"_a,
             WithoutGil());
  module.def("run_offline", run_offline, "model"_a, "loss"_a, "updates"_a, "callbacks"_a,
             "observe"_a, WithoutGil());
  module.def("evaluate", evaluate, "sampler"_a, "sampling"_a, "callbacks"_a, "observe"_a,
             WithoutGil());
  module.def("measure_losses", measure_losses, "replica"_a, "distribution"_a, "loss"_a, "groups"_a,
             "teacher"_a, "check"_a, WithoutGil());
  module.def("sample", primitives::sample, "sampler"_a, "sampling"_a, "batch"_a, "check"_a,
             WithoutGil());
  module.def("score", primitives::score, "replica"_a, "distribution"_a, "groups"_a, "check"_a,
             WithoutGil());
  module.def("train", primitives::train, "model"_a, "distribution"_a, "loss"_a, "groups"_a,
             "step"_a, "check"_a, WithoutGil());
  module.def("train_and_score", train_and_score, "model"_a, "distribution"_a, "loss"_a, "groups"_a,
             "waiting"_a, "step"_a, "check"_a, WithoutGil());
}

}  // namespace

void bind_engine(py::module_& module) {
  bind_settings(module);
  bind_tensor_files(module);
  bind_model(module);
  bind_image_encoder(module);
  bind_objectives(module);
  bind_algorithms(module);
}

}  // namespace rollmesh::bindings
