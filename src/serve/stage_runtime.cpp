#include "serve/stage_runtime.h"

namespace rollmesh::serve {
namespace {

// An update, even an empty one, tells the router that the loop is not stuck.
constexpr Seconds pulse{1};

}  // namespace

StageRuntime::StageRuntime(control::Worker& worker, control::Command& command,
                           comm::ProcessGroup team)
    : worker_(worker), command_(command), team_(std::move(team)) {}

std::vector<ReplicaCommand> StageRuntime::receive(bool is_busy) {
  gauges_.busy_seconds += since_received_.seconds();
  if (!updates_.empty() || since_flush_.elapsed() >= pulse) flush();
  Json orders = Json::array();
  for (control::Message& message : command_.receive_from_controller(is_busy ? Seconds(0) : pulse)) {
    if (!message.tensors.empty()) {
      const ReplicaCommand order = message.body;
      worker_.keep(input_of(order.visit), {{.tensors = std::move(message.tensors)}, order.names});
    }
    orders.push_back(std::move(message.body));
  }
  orders = std::move(team_.all_gather_json(std::move(orders)).front());
  since_received_ = {};
  return orders;
}

control::StoredResult StageRuntime::take(int64_t visit) { return worker_.take(input_of(visit)); }

void StageRuntime::begin(int64_t visit) { begun_.try_emplace(visit); }

void StageRuntime::report(int64_t visit, Json value) {
  updates_.push_back({visit, ReplicaUpdate::Kind::report, std::move(value)});
}

void StageRuntime::have_consumed(int64_t visit) {
  updates_.push_back({visit, ReplicaUpdate::Kind::consumed});
}

void StageRuntime::keep(int64_t visit, control::StoredResult output) {
  worker_.keep(output_of(visit), std::move(output));
}

void StageRuntime::pass(int64_t visit, Json metadata, int64_t bytes) {
  end(visit, ReplicaUpdate::Kind::passed, std::move(metadata));
  updates_.back().bytes = bytes;
}

void StageRuntime::finish(int64_t visit, Payload output) {
  if (command_.arguments().at("is_last")) {
    end(visit, ReplicaUpdate::Kind::done, std::move(output.metadata));
    updates_.back().names = std::move(output.names);
    flush(std::move(output.tensors));
    return;
  }
  const int64_t bytes = output.bytes();
  keep(visit, {{.tensors = std::move(output.tensors)}, std::move(output.names)});
  pass(visit, std::move(output.metadata), bytes);
  flush();
}

void StageRuntime::end(int64_t visit, ReplicaUpdate::Kind kind, Json value) {
  const auto begun = begun_.extract(visit);
  updates_.push_back({visit, kind, std::move(value), begun ? begun.mapped().seconds() : 0});
}

void StageRuntime::flush(std::vector<at::Tensor> tensors) {
  gauges_.results = worker_.count_results();
  command_.send_to_controller(
      {Json::array({std::exchange(updates_, {}), gauges_}), std::move(tensors)});
  since_flush_ = {};
}

}  // namespace rollmesh::serve
