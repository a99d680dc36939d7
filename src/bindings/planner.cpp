#include "bindings/bindings.h"
#include "planner/find_plan.h"
#include "planner/published_runs.h"
#include "planner/serving_replica.h"

namespace rollmesh::bindings {
namespace {

using namespace py::literals;
using namespace planner;
using std::optional;

void bind_placements(const py::module_& module) {
  py::class_<schema::MeshShape> shape(module, "MeshShape");
  shape.def(py::init<int64_t, int64_t, int64_t, int64_t, int64_t>(), "dp"_a = 1, "pp"_a = 1,
            "tp"_a = 1, "ep"_a = 1, "cp"_a = 1);
  shape.def_readonly("ep", &schema::MeshShape::ep);
  for (const schema::MeshAxis& axis : schema::mesh_axes) shape.def_readonly(axis.name, axis.size);
  py::class_<schema::DeviceMesh>(module, "DeviceMesh")
      .def(py::init<std::vector<int64_t>, schema::MeshShape>(), "ranks"_a, "shape"_a)
      .def("last_stage", &schema::DeviceMesh::last_stage)
      .def_readonly("ranks", &schema::DeviceMesh::ranks)
      .def_readonly("shape", &schema::DeviceMesh::shape);
  py::class_<schema::CallOptions>(module, "CallOptions")
      .def_readonly("shard_weights", &schema::CallOptions::shard_weights)
      .def_readonly("offload", &schema::CallOptions::offload)
      .def_readonly("offload_optimizer", &schema::CallOptions::offload_optimizer)
      .def_readonly("offload_activations", &schema::CallOptions::offload_activations)
      .def_readonly("shard_gradients", &schema::CallOptions::shard_gradients)
      .def_readonly("micro_batch_tokens", &schema::CallOptions::micro_batch_tokens)
      .def_readonly("recompute", &schema::CallOptions::recompute)
      .def_readonly("state_slots", &schema::CallOptions::state_slots)
      .def_readonly("cache_tokens", &schema::CallOptions::cache_tokens)
      .def_readonly("reuse_tokens", &schema::CallOptions::reuse_tokens);
  py::class_<schema::Placement>(module, "Placement")
      .def(py::init())
      .def(py::init<schema::DeviceMesh>(), "mesh"_a)
      .def(py::init<schema::DeviceMesh, schema::CallOptions>(), "mesh"_a, "options"_a)
      .def_readonly("mesh", &schema::Placement::mesh)
      .def_readonly("options", &schema::Placement::options);
  py::class_<schema::Plan>(module, "Plan")
      .def_readonly("calls", &schema::Plan::calls)
      .def_readonly("peak_bytes", &schema::Plan::peak_bytes);
}

void bind_hardware(const py::module_& module) {
  py::class_<CostConstants>(module, "CostConstants")
      .def(py::init(&constants_from_map), "constants"_a)
      .def_property_readonly("constants", constants_to_map);
  py::class_<DeviceSpec>(module, "DeviceSpec")
      .def(py::init<int64_t, int64_t, bool, double, double, double, double, double, CostConstants,
                    CostConstants, bool, double, double, double, bool, double, bool, bool, int64_t,
                    int64_t, bool, bool, int64_t, int64_t, double, double, double, double>(),
           "free_bytes"_a, "efficient_tokens"_a, "is_fused"_a, "flops"_a, "bandwidth"_a, "link"_a,
           "network"_a, "host_link"_a, "training"_a, "generation"_a, "is_exact"_a = false,
           "message_link"_a = 0.0, "message_network"_a = 0.0,
           "host_bytes"_a = DeviceSpec().host_bytes, "rounds_activations"_a = false,
           "samples_per_prompt_read"_a = DeviceSpec().samples_per_prompt_read,
           "has_graphs"_a = false, "is_dedicated"_a = false,
           "head_chunk_tokens"_a = DeviceSpec().head_chunk_tokens, "head_chunks"_a = 1,
           "has_fused_entropy"_a = false, "stores_masks"_a = false, "threads"_a = 0,
           "attention_panel"_a = 0, "int8_speedup"_a = 1.0, "int4_speedup"_a = 1.0,
           "host_bandwidth"_a = DeviceSpec().host_bandwidth, "sum_link"_a = 0.0);
  py::class_<NodeGroup>(module, "NodeGroup")
      .def(py::init<DeviceSpec, int64_t, int64_t>(), "device"_a, "count"_a, "size"_a)
      .def_readonly("count", &NodeGroup::count)
      .def_readonly("size", &NodeGroup::size);
  py::class_<ExecutionStyle>(module, "ExecutionStyle")
      .def(py::init<double, bool, bool, double, int, int64_t, bool>(), "value_bytes"_a,
           "splits_sequences"_a, "stores_scores"_a, "recomputed"_a, "sharding"_a, "interleave"_a,
           "recomputes_attention"_a);
  py::class_<DenseSizes>(module, "DenseSizes")
      .def(py::init<int64_t, int64_t, int64_t, int64_t, int64_t, int64_t, int64_t, bool, bool>(),
           "layers"_a, "hidden"_a, "heads"_a, "kv_heads"_a, "head_size"_a, "intermediate"_a,
           "vocabulary"_a, "gated"_a, "tied"_a);
  py::class_<PublishedRun>(module, "PublishedRun")
      .def(py::init<DenseSizes, schema::MeshShape, int64_t, int64_t, int64_t, int64_t,
                    ExecutionStyle, int64_t>(),
           "model"_a, "shape"_a, "node_size"_a, "batch"_a, "tokens"_a, "micro_batch"_a, "style"_a,
           "new_tokens"_a);
  py::class_<RunPrediction>(module, "RunPrediction")
      .def_readonly("seconds", &RunPrediction::seconds)
      .def_readonly("peak_bytes", &RunPrediction::peak_bytes)
      .def_readonly("fits", &RunPrediction::fits);
  py::class_<RunPredictor>(module, "RunPredictor")
      .def(py::init<PublishedRun, DeviceSpec>(), "run"_a, "device"_a)
      .def("predict", &RunPredictor::predict, "constants"_a);
}

void bind_graph(py::module_& module) {
  py::enum_<CallKind>(module, "CallKind")
      .value("generate", CallKind::generate)
      .value("score", CallKind::score)
      .value("train", CallKind::train);
  py::enum_<schema::ModelRole>(module, "ModelRole")
      .value("policy", schema::ModelRole::policy)
      .value("reference", schema::ModelRole::reference)
      .value("critic", schema::ModelRole::critic)
      .value("reward", schema::ModelRole::reward)
      .value("teacher", schema::ModelRole::teacher);
  py::class_<schema::CallSpec>(module, "CallSpec")
      .def_readonly("name", &schema::CallSpec::name)
      .def_readonly("kind", &schema::CallSpec::kind)
      .def_readonly("role", &schema::CallSpec::role)
      .def_readonly("weight_source", &schema::CallSpec::weight_source);
  py::enum_<schema::GraphKind>(module, "GraphKind")
      .value("online", schema::GraphKind::online)
      .value("offline", schema::GraphKind::offline)
      .value("evaluation", schema::GraphKind::evaluation)
      .value("sampling", schema::GraphKind::sampling)
      .value("scoring", schema::GraphKind::scoring);
  py::class_<schema::GraphSettings>(module, "GraphSettings")
      .def(py::init<schema::GraphKind, bool, bool, bool, bool, bool, bool, bool, bool, int64_t,
                    int64_t, std::vector<std::string>, bool>(),
           "kind"_a, py::kw_only(), "has_reference"_a = false, "has_critic"_a = false,
           "has_lora"_a = false, "has_eval_set"_a = false, "has_turns"_a = false,
           "kl_in_reward"_a = false, "whitens"_a = false, "streams"_a = true, "max_staleness"_a = 0,
           "resample"_a = 0, "reward_models"_a = std::vector<std::string>(),
           "has_teacher"_a = false);
  module.def(
      "list_model_calls",
      [](const schema::GraphSettings& algorithm) {
        return schema::describe_graph(algorithm).calls;
      },
      "algorithm"_a);
}

void bind_problem(const py::module_& module) {
  py::class_<Workload>(module, "Workload")
      .def(py::init<int64_t, int64_t, int64_t, int64_t, double, double, bool, int64_t, bool, bool,
                    int64_t, schema::GraphSettings, bool, bool, int64_t, int64_t,
                    optional<double>>(),
           "rows"_a, "samples"_a, "prompt_tokens"_a, "completion_tokens"_a, "mean_prompt_tokens"_a,
           "mean_completion_tokens"_a, "bfloat16"_a, "optimizer_moments"_a, "has_pairs"_a,
           "reads_entropy"_a, "updates"_a, "algorithm"_a, "has_sampling_masks"_a = false,
           "has_balancing_loss"_a = false, "iterations"_a = 1, "teacher_hidden"_a = 0,
           "completion_stddev"_a = py::none());
  py::class_<PinnedSettings>(module, "PinnedSettings")
      .def(py::init<optional<std::vector<int64_t>>, optional<int64_t>, optional<int64_t>,
                    optional<int64_t>, optional<bool>, optional<bool>, optional<bool>,
                    optional<bool>, optional<int64_t>, optional<int64_t>, optional<int64_t>,
                    optional<int64_t>, optional<bool>, optional<bool>>(),
           "workers"_a = py::none(), "tp"_a = py::none(), "pp"_a = py::none(),
           "micro_batch_tokens"_a = py::none(), "recompute"_a = py::none(),
           "shard_gradients"_a = py::none(), "shard_weights"_a = py::none(),
           "offload"_a = py::none(), "cache_tokens"_a = py::none(), "reuse_tokens"_a = py::none(),
           "ep"_a = py::none(), "cp"_a = py::none(), "offload_optimizer"_a = py::none(),
           "offload_activations"_a = py::none());
  py::class_<ModelCall>(module, "ModelCall")
      .def(py::init<std::string, CallKind, schema::ModelSpec, PinnedSettings, std::string, double,
                    int64_t>(),
           "name"_a, "kind"_a, "model"_a, "pins"_a, "weight_source"_a, "off_step_share"_a,
           "classifier_params"_a);
  py::class_<Problem>(module, "Problem")
      .def(py::init<std::vector<ModelCall>, Workload, Cluster, bool, bool>(), "calls"_a,
           "workload"_a, "cluster"_a, "prefers_default_tp"_a, "has_memory_cap"_a = false);
}

void bind_forecast(py::module_& module) {
  py::enum_<Activity>(module, "Activity")
      .value("work", Activity::work)
      .value("update", Activity::update)
      .value("reshard", Activity::reshard)
      .value("offload", Activity::offload)
      .value("restore", Activity::restore);
  py::class_<TimelineEvent>(module, "TimelineEvent")
      .def_readonly("call", &TimelineEvent::call)
      .def_readonly("activity", &TimelineEvent::activity)
      .def_readonly("step", &TimelineEvent::step)
      .def_readonly("start", &TimelineEvent::start)
      .def_readonly("end", &TimelineEvent::end);
  py::class_<Timeline>(module, "Timeline")
      .def_readonly("step_seconds", &Timeline::step_seconds)
      .def_readonly("events", &Timeline::events);
  py::class_<CallForecast>(module, "CallForecast")
      .def_readonly("name", &CallForecast::name)
      .def_readonly("seconds", &CallForecast::seconds)
      .def_readonly("is_in_step", &CallForecast::is_in_step)
      .def_readonly("resident_bytes", &CallForecast::resident_bytes)
      .def_readonly("peak_bytes", &CallForecast::peak_bytes)
      .def_readonly("cuts_sequences", &CallForecast::cuts_sequences);
  py::class_<Forecast>(module, "Forecast")
      .def_readonly("plan", &Forecast::plan)
      .def_readonly("calls", &Forecast::calls)
      .def_readonly("timeline", &Forecast::timeline)
      .def_readonly("lower_bound_seconds", &Forecast::lower_bound_seconds)
      .def_readonly("host_bytes", &Forecast::host_bytes);
  py::class_<ServingReplica>(module, "ServingReplica")
      .def(py::init<schema::ModelSpec, std::vector<schema::ModelSpec>, schema::MeshShape, bool,
                    int64_t, int64_t, double, optional<int64_t>>(),
           "model"_a, "adapters"_a, "shape"_a, "bfloat16"_a, "context"_a, "batch"_a,
           "cache_share"_a, "cache_tokens"_a);
  module.def(
      "fit_replica",
      [](const ServingReplica& replica, int64_t free_bytes, int64_t efficient_tokens, bool is_fused,
         int64_t head_chunk_tokens, bool has_graphs) {
        DeviceSpec device = {free_bytes, efficient_tokens, is_fused};
        device.head_chunk_tokens = head_chunk_tokens;
        device.has_graphs = has_graphs;
        const schema::CallOptions options = fit_replica(replica, device);
        return std::pair(options, fit_transfers(replica, device, options));
      },
      "replica"_a, "free_bytes"_a, "efficient_tokens"_a, "is_fused"_a, "head_chunk_tokens"_a,
      "has_graphs"_a = false);
  module.def("find_plan", find_plan, "problem"_a, WithoutGil());
  module.def("simulate_plan", simulate_plan, "problem"_a, WithoutGil());
  module.def("time_one_layout", time_one_layout, "problem"_a, "tp"_a, WithoutGil());
}

}  // namespace

void bind_planner(py::module_& module) {
  bind_placements(module);
  bind_hardware(module);
  bind_graph(module);
  bind_problem(module);
  bind_forecast(module);
}

}  // namespace rollmesh::bindings
