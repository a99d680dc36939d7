#include "serve/router.h"

#include <algorithm>

namespace rollmesh::serve {

Router::Router(RouterConfig config) : config_(std::move(config)) {
  for (const StageConfig& stage : config_.stages)
    stages_.push_back({stage, Autoscaler(stage.min_replicas)});
}

std::optional<int64_t> Router::submit(Payload input) {
  const int64_t id = next_request_++;
  RoutedRequest& request = requests_[id];
  request.metadata = input.metadata;
  request.input = std::move(input);
  enqueue(id, 0, nullptr);
  dispatch();
  const std::set<int64_t>& queue = stages_.front().queue;
  if (!queue.contains(id) || std::ssize(queue) <= config_.max_queued) return id;
  cancel(id);
  return std::nullopt;
}

void Router::cancel(int64_t request) {
  const auto entry = requests_.extract(request);
  if (entry.empty()) return;
  stages_[entry.mapped().stage].queue.erase(request);
  const std::optional<int64_t> assignment_id = entry.mapped().assignment_id;
  // A replica that is still fetching the input has not been told to start. `on_input_fetched`
  // closes that assignment.
  if (assignment_id && assignments_.at(*assignment_id).pending_fetches == 0) {
    assignments_.at(*assignment_id)
        .replica->send({.assignment_id = *assignment_id, .cancels = true});
  }
}

void Router::fail(int64_t request_id, RouterEvent::Kind kind, const std::string& reason) {
  cancel(request_id);
  events_.push_back({request_id, kind, {reason}});
}

void Router::add_replica(int64_t stage, StageProgram program) {
  stages_.at(stage).replicas.push_back(
      std::make_shared<ReplicaHandle>(std::move(program), stage + 1 == std::ssize(stages_)));
  stages_[stage].unavailable_reason.reset();
  dispatch();
}

void Router::mark_unavailable(int64_t stage, const std::string& reason) {
  if (stages_.at(stage).replicas.empty()) stages_[stage].unavailable_reason = reason;
  dispatch();
}

void Router::advance() {
  for (StageState& stage : stages_) {
    for (const ReplicaPointer& replica : std::vector(stage.replicas)) poll_replica(replica, stage);
  }
  check_deadlines();
  for (int64_t stage = 0; stage < std::ssize(stages_); ++stage) autoscale(stage);
  dispatch();
}

void Router::poll_replica(const ReplicaPointer& replica, StageState& stage) {
  try {
    while (!replica->is_evicted()) {
      std::optional<control::Response> response = replica->poll();
      if (!response) break;
      Json& body = response->value.body;
      if (response->slot == control::fetch_done_slot) {
        on_input_fetched(assignment_of_result(body.at(0)),
                         body.at(1).get<std::optional<std::string>>());
        continue;
      }
      // Any other message is [updates, stats], from `StageRuntime::flush`.
      for (const Json& update : body.at(0)) on_update(update, response->value.tensors);
      ReplicaStats& stats = replica->stats[response->worker];
      const ReplicaStats before = std::exchange(stats, body.at(1).get<ReplicaStats>());
      stage.busy_seconds +=
          (stats.busy_seconds - before.busy_seconds) / real(std::ssize(replica->dp_assignments));
      replica->since_last_update = {};
    }
  } catch (const std::exception& error) {
    on_replica_lost(replica, error.what());
  }
  if (replica->since_last_update.elapsed() > config_.step_timeout) {
    on_replica_lost(replica, concat("a step has taken over ", config_.step_timeout.count(),
                                    " s. --step-timeout sets that limit."));
  }
}

void Router::on_input_fetched(int64_t assignment_id, const std::optional<std::string>& error) {
  Assignment& assignment = assignments_.at(assignment_id);
  if (error) assignment.fetch_error = error;
  if (--assignment.pending_fetches > 0) return;
  assignment.transfer_seconds = assignment.age.seconds();
  // Dropping the lease on the source frees the sender's output buffer.
  const ReplicaPointer sender = std::exchange(assignment.source, nullptr)->replica();
  if (const std::optional<std::string> reason = assignment.fetch_error) {
    const int64_t request_id = close_assignment(assignment_id).request;
    on_replica_lost(sender, *reason);
    replay(request_id, /*counts_as_failure=*/true, *reason);
  } else if (requests_.contains(assignment.request)) {
    start_assignment(assignment_id);
  } else {
    close_assignment(assignment_id);
  }
}

void Router::on_update(ReplicaUpdate update, std::vector<at::Tensor>& tensors) {
  Assignment& assignment = assignments_.at(update.assignment_id);
  const auto request = requests_.find(assignment.request);
  if (update.kind == ReplicaUpdate::Kind::consumed) {
    assignment.input.reset();
  } else if (update.kind != ReplicaUpdate::Kind::report) {
    Assignment closed = close_assignment(update.assignment_id);
    if (request != requests_.end()) leave_stage(std::move(closed), std::move(update), tensors);
  } else if (request != requests_.end()) {
    if (stages_[assignment.stage].config.resumes) {
      request->second.reports.push_back(update.value);
      request->second.failed_attempts = 0;
      if (assignment.replica->exclusive_assignment == update.assignment_id)
        assignment.replica->exclusive_assignment = -1;
    }
    events_.push_back({assignment.request, RouterEvent::Kind::report, {std::move(update.value)}});
  }
}

void Router::leave_stage(Assignment assignment, ReplicaUpdate update,
                         std::vector<at::Tensor>& tensors) {
  RoutedRequest& request = requests_.at(assignment.request);
  const std::string& name = stages_[assignment.stage].config.name;
  const double waiting =
      request.since_enqueued.seconds() - assignment.transfer_seconds - update.seconds;
  const Json timing = {{"stage", name},
                       {"waiting", std::max(0.0, waiting)},
                       {"transfer", assignment.transfer_seconds},
                       {"compute", update.seconds}};
  events_.push_back({assignment.request, RouterEvent::Kind::timing, {timing}});
  if (update.kind == ReplicaUpdate::Kind::passed) {
    request.metadata.update(update.value);
    assignment.output->set_bytes(update.bytes);
    enqueue(assignment.request, assignment.stage + 1, std::move(assignment.output));
  } else if (update.kind == ReplicaUpdate::Kind::done) {
    Payload output = {std::move(update.value), std::move(update.names)};
    if (!output.names.empty()) output.tensors = std::move(tensors);
    events_.push_back({assignment.request, RouterEvent::Kind::done, std::move(output)});
    requests_.erase(assignment.request);
  } else if (update.kind == ReplicaUpdate::Kind::refused) {
    fail(assignment.request, RouterEvent::Kind::refused, update.value);
  } else {
    fail(assignment.request, RouterEvent::Kind::failed,
         concat("`", name, "` failed: ", update.value.get<std::string>()));
  }
}

Router::Assignment Router::close_assignment(int64_t assignment_id) {
  Assignment assignment = std::move(assignments_.extract(assignment_id).mapped());
  --assignment.replica->assignments;
  --assignment.replica->dp_assignments[assignment.dp_rank];
  if (assignment.replica->exclusive_assignment == assignment_id)
    assignment.replica->exclusive_assignment = -1;
  if (const auto request = requests_.find(assignment.request); request != requests_.end())
    request->second.assignment_id.reset();
  return assignment;
}

void Router::on_replica_lost(const ReplicaPointer& replica, const std::string& reason) {
  if (replica->is_evicted()) return;
  replica->evict();
  for (StageState& stage : stages_) {
    if (std::erase(stage.replicas, replica) == 0) continue;
    ++stage.lost_replicas;
    events_.push_back(
        {.value = {concat("a replica of `", stage.config.name, "` is lost: ", reason)}});
  }
  // Transfers from the lost replica need no handling here. Their receivers report a failed fetch to
  // `on_input_fetched`.
  std::vector<int64_t> lost_assignments;
  for (const auto& [id, assignment] : assignments_) {
    if (assignment.replica == replica) lost_assignments.push_back(id);
  }
  for (const int64_t id : lost_assignments) {
    const Assignment assignment = close_assignment(id);
    // The loss counts as a failed attempt only if the request had started on the replica.
    replay(assignment.request, assignment.pending_fetches == 0, reason);
  }
  // Queued requests whose input tensors were on the lost replica must be recomputed.
  std::vector<int64_t> orphans;
  for (const auto& [id, request] : requests_) {
    if (request.source && request.source->replica() == replica) orphans.push_back(id);
  }
  for (const int64_t id : orphans) replay(id, /*counts_as_failure=*/false, reason);
}

void Router::replay(int64_t request_id, bool counts_as_failure, const std::string& reason) {
  const auto found = requests_.find(request_id);
  if (found == requests_.end()) return;
  RoutedRequest& request = found->second;
  StageState& stage = stages_[request.stage];
  if (counts_as_failure && ++request.failed_attempts > config_.max_replays) {
    fail(request_id, RouterEvent::Kind::failed,
         concat("`", stage.config.name, "` was lost under this request, which has had ",
                config_.max_replays, " replays: ", reason));
    return;
  }
  ++stage.replays;
  stage.queue.erase(request_id);
  request.metadata = request.input.metadata;
  enqueue(request_id, 0, nullptr);
}

void Router::check_deadlines() {
  // Ids grow with time, so the first request is the oldest.
  while (!requests_.empty() && requests_.begin()->second.age.elapsed() > config_.request_timeout) {
    fail(requests_.begin()->first, RouterEvent::Kind::timed_out,
         concat("the request was not done in ", config_.request_timeout.count(),
                " s. The server's --timeout sets that limit."));
  }
  std::vector<ReplicaPointer> senders;
  for (const auto& [id, assignment] : assignments_) {
    if (assignment.source && assignment.age.elapsed() > config_.transfer_timeout)
      senders.push_back(assignment.source->replica());
  }
  for (const ReplicaPointer& sender : senders) {
    on_replica_lost(sender, concat("it has not handed over its tensors in ",
                                   config_.transfer_timeout.count(), " s."));
  }
}

std::vector<StageStatus> Router::status() const {
  std::vector<StageStatus> all;
  for (const StageState& stage : stages_) {
    StageStatus& status = all.emplace_back(StageStatus{stage.autoscaler.target()});
    const auto total = [&](const auto& field) {
      int64_t sum = 0;
      for (const ReplicaPointer& replica : stage.replicas) sum += std::invoke(field, *replica);
      return real(sum);
    };
    const auto total_stat = [&](int64_t ReplicaStats::* field) {
      return total([&](const ReplicaHandle& replica) {
        int64_t sum = 0;
        for (const auto& [worker, stats] : replica.stats) sum += stats.*field;
        return sum;
      });
    };
    for (const ReplicaPointer& replica : stage.replicas) status.meshes.push_back(replica->ranks());
    status.metrics = {{"replicas", real(std::ssize(stage.replicas))},
                      {"queued_requests", real(std::ssize(stage.queue))},
                      {"running_requests", total(&ReplicaHandle::assignments)},
                      {"input_bytes", total(&ReplicaHandle::input_bytes)},
                      {"output_bytes", total(&ReplicaHandle::output_bytes)},
                      {"buffers", total_stat(&ReplicaStats::results)},
                      {"kv_pages", total_stat(&ReplicaStats::pages)},
                      {"busy_seconds_total", stage.busy_seconds},
                      {"lost_replicas_total", real(stage.lost_replicas)},
                      {"replays_total", real(stage.replays)}};
  }
  return all;
}

}  // namespace rollmesh::serve
