#include "serve/stage_runtime.h"

namespace rollmesh::serve {
namespace {

// A stage sends the router a message about this often, even with no updates, to show that its loop
// is not stuck.
constexpr Seconds heartbeat_interval{1};

}  // namespace

StageRuntime::StageRuntime(control::Worker& worker, control::Command& command,
                           comm::ProcessGroup group, comm::ProcessGroup replicas)
    : worker_(worker),
      command_(command),
      group_(std::move(group)),
      replicas_(std::move(replicas)) {}

std::vector<ReplicaCommand> StageRuntime::receive(bool is_busy) {
  stats_.busy_seconds += since_received_.seconds();
  if (!updates_.empty() || since_flush_.elapsed() >= heartbeat_interval) flush();
  Json commands = Json::array();
  const bool waits = !is_busy && replicas_.rank() == 0;
  for (control::Message& message :
       command_.receive_from_controller(waits ? heartbeat_interval : Seconds(0))) {
    if (!message.tensors.empty()) {
      const ReplicaCommand command = message.body;
      worker_.store_result(input_result_id(command.assignment_id),
                           {{.tensors = std::move(message.tensors)}, command.names});
    }
    commands.push_back(std::move(message.body));
  }
  // Only the first worker hears from the router, so it shares the commands with the rest.
  commands = std::move(replicas_.all_gather_json(std::move(commands)).front());
  std::vector<ReplicaCommand> own = group_.all_gather_json(std::move(commands)).front();
  std::erase_if(own, [&](const ReplicaCommand& command) {
    return !command.cancels && command.dp_rank != replicas_.rank();
  });
  since_received_ = {};
  return own;
}

control::StoredResult StageRuntime::take_input(int64_t assignment_id) {
  return worker_.take_result(input_result_id(assignment_id));
}

void StageRuntime::mark_started(int64_t assignment_id) {
  compute_timers_.try_emplace(assignment_id);
}

void StageRuntime::report(int64_t assignment_id, Json value) {
  updates_.push_back({assignment_id, ReplicaUpdate::Kind::report, std::move(value)});
}

void StageRuntime::release_input(int64_t assignment_id) {
  updates_.push_back({assignment_id, ReplicaUpdate::Kind::consumed});
}

void StageRuntime::store_output(int64_t assignment_id, control::StoredResult output) {
  worker_.store_result(output_result_id(assignment_id), std::move(output));
}

void StageRuntime::pass_to_next_stage(int64_t assignment_id, Json metadata, int64_t bytes) {
  end(assignment_id, ReplicaUpdate::Kind::passed, std::move(metadata));
  updates_.back().bytes = bytes;
}

void StageRuntime::finish(int64_t assignment_id, Payload output) {
  if (command_.arguments().at("is_last")) {
    end(assignment_id, ReplicaUpdate::Kind::done, std::move(output.metadata));
    updates_.back().names = std::move(output.names);
    flush(std::move(output.tensors));
    return;
  }
  const int64_t bytes = output.bytes();
  store_output(assignment_id, {{.tensors = std::move(output.tensors)}, std::move(output.names)});
  pass_to_next_stage(assignment_id, std::move(output.metadata), bytes);
  flush();
}

void StageRuntime::end(int64_t assignment_id, ReplicaUpdate::Kind kind, Json value) {
  const auto timer = compute_timers_.extract(assignment_id);
  updates_.push_back({assignment_id, kind, std::move(value), timer ? timer.mapped().seconds() : 0});
}

void StageRuntime::flush(std::vector<at::Tensor> tensors) {
  stats_.results = worker_.count_results();
  command_.send_to_controller(
      {Json::array({std::exchange(updates_, {}), stats_}), std::move(tensors)});
  since_flush_ = {};
}

}  // namespace rollmesh::serve
