#include <torch/csrc/utils/pybind.h>

#include "bindings/bindings.h"
#include "calls/generation_service.h"
#include "serve/external_stage.h"
#include "serve/language_stage.h"
#include "serve/router_service.h"

// JSON values pass between Python and C++ as text.
namespace rollmesh::bindings {
namespace {

using namespace py::literals;
using serve::Payload;
using Tensors = std::map<std::string, at::Tensor>;

std::string to_text(const Json& value) {
  return value.dump(-1, ' ', false, Json::error_handler_t::replace);
}

Tensors by_name(const control::TensorNames& names, const std::vector<at::Tensor>& tensors) {
  Tensors named;
  for (std::size_t index = 0; index < names.size(); ++index)
    named[names[index]] = tensors.at(index);
  return named;
}

// The tensors are copied, because Python may change or free their memory afterwards.
Payload make_payload(const std::string& metadata, const Tensors& tensors) {
  Payload payload = {Json::parse(metadata)};
  for (const auto& [name, tensor] : tensors) {
    payload.names.push_back(name);
    payload.tensors.push_back(tensor.detach().to(at::device(at::kCPU), /*non_blocking=*/false,
                                                 /*copy=*/true, at::MemoryFormat::Contiguous));
  }
  return payload;
}

void bind_stage_runtime(const py::module_& module) {
  using serve::StageRuntime;
  py::enum_<serve::ReplicaUpdate::Kind>(module, "ReplicaUpdateKind")
      .value("refused", serve::ReplicaUpdate::Kind::refused)
      .value("failed", serve::ReplicaUpdate::Kind::failed)
      .value("cancelled", serve::ReplicaUpdate::Kind::cancelled);
  py::class_<StageRuntime>(module, "StageRuntime")
      .def(
          "receive",
          [](StageRuntime& self, bool is_busy) { return to_text(self.receive(is_busy)); },
          "is_busy"_a, WithoutGil())
      .def(
          "take_input",
          [](StageRuntime& self, int64_t assignment_id) {
            const auto [message, names] = self.take_input(assignment_id);
            return by_name(names, message.tensors);
          },
          "assignment_id"_a, WithoutGil())
      .def("mark_started", &StageRuntime::mark_started, "assignment_id"_a)
      .def(
          "report",
          [](StageRuntime& self, int64_t assignment_id, const std::string& value) {
            self.report(assignment_id, Json::parse(value));
          },
          "assignment_id"_a, "value"_a)
      .def(
          "finish",
          [](StageRuntime& self, int64_t assignment_id, const std::string& metadata,
             const Tensors& tensors) {
            self.finish(assignment_id, make_payload(metadata, tensors));
          },
          "assignment_id"_a, "metadata"_a, "tensors"_a, WithoutGil())
      .def(
          "end",
          [](StageRuntime& self, int64_t assignment_id, serve::ReplicaUpdate::Kind kind,
             const std::string& reason) { self.end(assignment_id, kind, reason); },
          "assignment_id"_a, "kind"_a, "reason"_a);
}

void bind_programs(py::module_& module) {
  const py::class_<serve::StageProgram> program(module, "StageProgram");
  py::enum_<generate::KvTransferRole>(module, "KvTransferRole")
      .value("none", generate::KvTransferRole::none)
      .value("producer", generate::KvTransferRole::producer)
      .value("consumer", generate::KvTransferRole::consumer);
  py::class_<serve::LanguageStageConfig>(module, "LanguageStageConfig")
      .def(py::init<generate::KvTransferRole, std::vector<int64_t>, std::string, int64_t,
                    std::string>(),
           "kv_role"_a, "banned"_a, "tokenizer"_a, "transfer_bytes"_a, "image_encoder"_a = "");
  module.def("make_language_program", serve::make_language_program, "model"_a, "adapters"_a,
             "language"_a, WithoutGil());
  module.def("load_external_stage", serve::load_external_stage, "group"_a, "description"_a,
             WithoutGil());
}

void bind_service(const py::module_& module) {
  using serve::RouterEvent;
  using serve::RouterService;
  py::class_<serve::StageConfig>(module, "StageConfig")
      .def(py::init<std::string, int64_t, int64_t, int64_t, int64_t, bool>(), "name"_a,
           "batch_size"_a, "prefetch"_a, "min_replicas"_a, "max_replicas"_a, "resumes"_a);
  py::enum_<serve::DispatchPolicy>(module, "DispatchPolicy")
      .value("central", serve::DispatchPolicy::central)
      .value("pull", serve::DispatchPolicy::pull);
  py::class_<serve::RouterConfig>(module, "RouterConfig")
      .def(py::init<std::vector<serve::StageConfig>, serve::DispatchPolicy, int64_t, int64_t,
                    int64_t, Seconds, Seconds, Seconds, Seconds>(),
           "stages"_a, "dispatch"_a, "max_queued"_a, "buffer_bytes"_a, "max_replays"_a,
           "request_timeout"_a, "step_timeout"_a, "transfer_timeout"_a, "scale_down_delay"_a);
  py::class_<serve::StageStatus>(module, "StageStatus")
      .def_readonly("target_replicas", &serve::StageStatus::target_replicas)
      .def_readonly("meshes", &serve::StageStatus::meshes)
      .def_readonly("metrics", &serve::StageStatus::metrics);
  const auto take_events = [](RouterService& self, int64_t limit) {
    // The names are in the order of `RouterEvent::Kind`.
    constexpr std::array kinds = {"start",   "report", "timing",      "notice",   "done",
                                  "refused", "failed", "unavailable", "timed_out"};
    std::vector<std::tuple<int64_t, std::string, std::string, Tensors>> events;
    for (const RouterEvent& event : self.events().take(limit)) {
      events.emplace_back(event.request, kinds.at(static_cast<std::size_t>(event.kind)),
                          to_text(event.value.metadata),
                          by_name(event.value.names, event.value.tensors));
    }
    return events;
  };
  py::class_<RouterService>(module, "RouterService")
      .def(py::init<control::WorkerPool&, serve::RouterConfig>(), "pool"_a, "config"_a,
           py::keep_alive<1, 2>(), WithoutGil())
      .def(
          "submit",
          [](RouterService& self, const std::string& metadata, const Tensors& tensors) {
            return self.submit(make_payload(metadata, tensors));
          },
          "metadata"_a, "tensors"_a, WithoutGil())
      .def("cancel", &RouterService::cancel, "request"_a, WithoutGil())
      .def("add_replica", &RouterService::add_replica, "stage"_a, "program"_a, WithoutGil())
      .def("mark_unavailable", &RouterService::mark_unavailable, "stage"_a, "reason"_a,
           WithoutGil())
      .def("status", &RouterService::status, WithoutGil())
      .def("fileno", [](RouterService& self) { return self.events().descriptor(); })
      .def("take_events", take_events, "limit"_a, WithoutGil())
      .def("close", &RouterService::close, WithoutGil());
}

// It has the same methods for requests and events as `RouterService`, but carries no tensors.
void bind_generation_service(const py::module_& module) {
  using calls::GenerationService;
  const auto take_events = [](GenerationService& self, int64_t limit) {
    std::vector<std::tuple<int64_t, std::string, std::string, Tensors>> events;
    for (const auto& [request, kind, value] : self.events().take(limit))
      events.emplace_back(request, kind, to_text(value), Tensors());
    return events;
  };
  py::class_<GenerationService>(module, "GenerationService")
      .def(py::init<const calls::WeightReplica&, std::vector<int64_t>, bool>(), "sampler"_a,
           "banned"_a, "trains"_a, py::keep_alive<1, 2>())
      .def("open", &GenerationService::open, WithoutGil())
      .def("close", &GenerationService::close, WithoutGil())
      .def(
          "submit",
          [](GenerationService& self, const std::string& metadata, const Tensors& /*tensors*/) {
            return self.submit(Json::parse(metadata));
          },
          "metadata"_a, "tensors"_a, WithoutGil())
      .def("cancel", &GenerationService::cancel, "request"_a, WithoutGil())
      .def("take_samples", &GenerationService::take_samples, "request"_a, "lengths"_a, WithoutGil())
      .def("fileno", [](GenerationService& self) { return self.events().descriptor(); })
      .def("take_events", take_events, "limit"_a, WithoutGil());
}

}  // namespace

void bind_serve(py::module_& module) {
  bind_stage_runtime(module);
  bind_programs(module);
  bind_service(module);
  bind_generation_service(module);
}

}  // namespace rollmesh::bindings
