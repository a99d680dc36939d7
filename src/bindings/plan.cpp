#include "bindings/bindings.h"
#include "plan/fit.h"
#include "plan/published.h"
#include "plan/replica.h"

namespace rollmesh::bindings {
namespace {

using namespace py::literals;
using namespace plan;
using std::optional;

void bind_placements(const py::module_& module) {
  py::class_<spec::Layout>(module, "Layout")
      .def(py::init<int64_t, int64_t, int64_t>(), "dp"_a, "pp"_a, "tp"_a)
      .def_readonly("dp", &spec::Layout::dp)
      .def_readonly("pp", &spec::Layout::pp)
      .def_readonly("tp", &spec::Layout::tp)
      .def_readonly("shard_weights", &spec::Layout::shard_weights)
      .def_readonly("offload", &spec::Layout::offload)
      .def_readonly("shard_gradients", &spec::Layout::shard_gradients)
      .def_readonly("micro_batch_tokens", &spec::Layout::micro_batch_tokens)
      .def_readonly("recompute", &spec::Layout::recompute)
      .def_readonly("cache_tokens", &spec::Layout::cache_tokens)
      .def_readonly("reuse_tokens", &spec::Layout::reuse_tokens);
  py::class_<spec::Placement>(module, "Placement")
      .def(py::init())
      .def(py::init<std::vector<int64_t>, spec::Layout>(), "mesh"_a, "layout"_a)
      .def_readonly("mesh", &spec::Placement::mesh)
      .def_readonly("layout", &spec::Placement::layout);
  py::class_<spec::Plan>(module, "Plan")
      .def_readonly("calls", &spec::Plan::calls)
      .def_readonly("peak_bytes", &spec::Plan::peak_bytes);
}

void bind_hardware(py::module_& module) {
  py::class_<Tuning>(module, "Tuning")
      .def(py::init(&make_tuning), "constants"_a)
      .def_property_readonly("constants", name_constants);
  py::class_<Device>(module, "Device")
      .def(py::init<int64_t, int64_t, bool, double, double, double, double, double, Tuning, Tuning,
                    bool, double, double, double>(),
           "free_bytes"_a, "efficient_tokens"_a, "is_fused"_a, "flops"_a, "bandwidth"_a, "link"_a,
           "network"_a, "host_link"_a, "training"_a, "generation"_a, "is_exact"_a = false,
           "message_link"_a = 0.0, "message_network"_a = 0.0, "host_bytes"_a = Device().host_bytes);
  py::class_<Nodes>(module, "Nodes")
      .def(py::init<Device, int64_t, int64_t>(), "device"_a, "count"_a, "size"_a)
      .def_readonly("count", &Nodes::count)
      .def_readonly("size", &Nodes::size);
  py::class_<Style>(module, "Style")
      .def(py::init<double, bool, bool, double, int, int64_t>(), "value_bytes"_a,
           "splits_sequences"_a, "stores_scores"_a, "recomputed"_a, "sharding"_a, "interleave"_a);
  py::class_<Run>(module, "Run")
      .def(
          py::init<spec::Model, spec::Layout, int64_t, int64_t, int64_t, int64_t, Style, int64_t>(),
          "model"_a, "layout"_a, "node_size"_a, "batch"_a, "tokens"_a, "micro_batch"_a, "style"_a,
          "new_tokens"_a);
  py::class_<Outcome>(module, "Outcome")
      .def_readonly("seconds", &Outcome::seconds)
      .def_readonly("peak_bytes", &Outcome::peak_bytes)
      .def_readonly("fits", &Outcome::fits);
  module.def("predict_run", predict_run, "run"_a, "device"_a, "tuning"_a);
}

void bind_problem(const py::module_& module) {
  py::class_<Workload>(module, "Workload")
      .def(py::init<int64_t, int64_t, int64_t, int64_t, double, double, bool, int64_t, bool, bool,
                    int64_t, bool, int64_t>(),
           "rows"_a, "samples"_a, "prompt_tokens"_a, "completion_tokens"_a, "mean_prompt_tokens"_a,
           "mean_completion_tokens"_a, "bfloat16"_a, "optimizer_moments"_a, "has_pairs"_a,
           "reads_entropy"_a, "updates"_a, "streams"_a, "max_staleness"_a);
  py::class_<Pins>(module, "Pins")
      .def(py::init<optional<std::vector<int64_t>>, optional<int64_t>, optional<int64_t>,
                    optional<int64_t>, optional<bool>, optional<bool>, optional<bool>,
                    optional<bool>, optional<int64_t>, optional<int64_t>>(),
           "workers"_a = py::none(), "tp"_a = py::none(), "pp"_a = py::none(),
           "micro_batch_tokens"_a = py::none(), "recompute"_a = py::none(),
           "shard_gradients"_a = py::none(), "shard_weights"_a = py::none(),
           "offload"_a = py::none(), "cache_tokens"_a = py::none(), "reuse_tokens"_a = py::none());
  py::enum_<Work>(module, "Work")
      .value("generate", Work::generate)
      .value("score", Work::score)
      .value("train", Work::train);
  py::class_<Call>(module, "Call")
      .def(py::init<std::string, Work, spec::Model, Pins, std::string, double, int64_t>(), "name"_a,
           "work"_a, "model"_a, "pins"_a, "holder"_a, "aside"_a, "foreign_weights"_a);
  py::class_<Problem>(module, "Problem")
      .def(py::init<std::vector<Call>, Workload, Cluster, bool>(), "calls"_a, "workload"_a,
           "cluster"_a, "prefers_its_tp"_a);
}

void bind_forecast(py::module_& module) {
  py::enum_<Activity>(module, "Activity")
      .value("work", Activity::work)
      .value("update", Activity::update)
      .value("reshard", Activity::reshard)
      .value("offload", Activity::offload)
      .value("restore", Activity::restore);
  py::class_<Event>(module, "Event")
      .def_readonly("call", &Event::call)
      .def_readonly("activity", &Event::activity)
      .def_readonly("step", &Event::step)
      .def_readonly("start", &Event::start)
      .def_readonly("end", &Event::end);
  py::class_<Timeline>(module, "Timeline")
      .def_readonly("step_seconds", &Timeline::step_seconds)
      .def_readonly("events", &Timeline::events);
  py::class_<CallForecast>(module, "CallForecast")
      .def_readonly("name", &CallForecast::name)
      .def_readonly("seconds", &CallForecast::seconds)
      .def_readonly("is_in_step", &CallForecast::is_in_step)
      .def_readonly("resident_bytes", &CallForecast::resident_bytes)
      .def_readonly("peak_bytes", &CallForecast::peak_bytes);
  py::class_<Forecast>(module, "Forecast")
      .def_readonly("plan", &Forecast::plan)
      .def_readonly("calls", &Forecast::calls)
      .def_readonly("timeline", &Forecast::timeline)
      .def_readonly("lower_bound_seconds", &Forecast::lower_bound_seconds)
      .def_readonly("pinned_bytes", &Forecast::pinned_bytes);
  py::class_<Replica>(module, "Replica")
      .def(py::init<spec::Model, std::vector<spec::Model>, spec::Layout, bool, int64_t, int64_t,
                    double, optional<int64_t>>(),
           "model"_a, "adapters"_a, "layout"_a, "bfloat16"_a, "context"_a, "batch"_a,
           "cache_share"_a, "cache_tokens"_a);
  module.def(
      "fit_replica",
      [](const Replica& replica, int64_t free_bytes, int64_t efficient_tokens, bool is_fused) {
        return fit_replica(replica, {free_bytes, efficient_tokens, is_fused});
      },
      "replica"_a, "free_bytes"_a, "efficient_tokens"_a, "is_fused"_a);
  module.def("fit", fit, "problem"_a, WithoutGil());
  module.def("time_one_layout", time_one_layout, "problem"_a, "tp"_a, WithoutGil());
}

}  // namespace

void bind_plan(py::module_& module) {
  bind_placements(module);
  bind_hardware(module);
  bind_problem(module);
  bind_forecast(module);
}

}  // namespace rollmesh::bindings
