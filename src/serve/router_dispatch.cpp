#include <algorithm>

#include "serve/router.h"

// The part of `Router` that decides which replica gets each request, and how many replicas each
// stage has.
namespace rollmesh::serve {
namespace {

// A request with this many failed attempts may itself be what crashes the replicas. It then runs
// alone on a replica, so that it takes no other request down with it.
constexpr int64_t attempts_before_isolation = 2;

}  // namespace

void Router::enqueue(int64_t request_id, int64_t stage, std::shared_ptr<const BufferLease> source) {
  RoutedRequest& request = requests_.at(request_id);
  request.stage = stage;
  request.source = std::move(source);
  request.since_enqueued = {};
  stages_[stage].queue.insert(request_id);
  const int64_t bytes = request.source ? request.source->bytes() : request.input.bytes();
  if (bytes > config_.buffer_bytes) {
    fail(request_id, RouterEvent::Kind::refused,
         concat("the request's tensors for `", stages_[stage].config.name, "` take ", bytes,
                " bytes, but a replica's buffers hold ", config_.buffer_bytes,
                ". Ask for less, or raise the server's --buffer-mib."));
  }
}

void Router::dispatch() {
  // The last stage goes first, because draining a stage's queue lifts the backpressure on the stage
  // before it.
  for (int64_t index = std::ssize(stages_) - 1; index >= 0; --index) {
    StageState& stage = stages_[index];
    while (stage.unavailable_reason && stage.replicas.empty() && !stage.queue.empty()) {
      fail(*stage.queue.begin(), RouterEvent::Kind::unavailable,
           stage.unavailable_reason.value_or(""));
    }
    while (!stage.queue.empty() && !is_backpressured(index)) {
      const ReplicaPointer replica = choose_replica(stage, requests_.at(*stage.queue.begin()));
      if (!replica) break;
      open_assignment(stage.queue.extract(stage.queue.begin()).value(), replica);
    }
  }
}

bool Router::is_backpressured(int64_t stage) const {
  if (stage + 1 == std::ssize(stages_)) return false;
  const StageState& next = stages_[stage + 1];
  return std::ssize(next.queue) > next.config.batch_size * next.config.max_replicas;
}

Router::ReplicaPointer Router::choose_replica(const StageState& stage,
                                              const RoutedRequest& request) const {
  const bool is_central = config_.dispatch == DispatchPolicy::central;
  const int64_t capacity = request.failed_attempts >= attempts_before_isolation
                               ? 1
                               : stage.config.batch_size + (is_central ? stage.config.prefetch : 0);
  const int64_t bytes = request.source ? request.source->bytes() : request.input.bytes();
  // Under central dispatch, the replica with the fewest assignments is best. Ties, and every choice
  // under pull dispatch, go to the replica that has waited longest for an assignment.
  const auto rank = [&](const ReplicaHandle& replica) {
    return std::pair(is_central ? replica.assignments : 0, replica.newest_assignment);
  };
  ReplicaPointer best;
  for (const ReplicaPointer& replica : stage.replicas) {
    const bool has_room = replica->assignments < capacity && replica->exclusive_assignment < 0 &&
                          replica->input_bytes + bytes <= config_.buffer_bytes &&
                          replica->output_bytes < config_.buffer_bytes;
    if (has_room && !replica->is_draining && (!best || rank(*replica) < rank(*best)))
      best = replica;
  }
  return best;
}

void Router::open_assignment(int64_t request_id, const ReplicaPointer& replica) {
  RoutedRequest& request = requests_.at(request_id);
  const int64_t assignment_id = next_assignment_++;
  const auto lightest = std::ranges::min_element(replica->dp_assignments);
  const int64_t dp_rank = lightest - replica->dp_assignments.begin();
  Assignment& assignment = assignments_[assignment_id] = {
      .request = request_id,
      .stage = request.stage,
      .replica = replica,
      .dp_rank = dp_rank,
      .input = std::make_unique<BufferLease>(replica, input_result_id(assignment_id), dp_rank,
                                             &ReplicaHandle::input_bytes),
      .output = std::make_unique<BufferLease>(replica, output_result_id(assignment_id), dp_rank,
                                              &ReplicaHandle::output_bytes),
      .source = std::move(request.source)};
  request.assignment_id = assignment_id;
  ++replica->assignments;
  ++*lightest;
  replica->newest_assignment = assignment_id;
  if (request.failed_attempts >= attempts_before_isolation)
    replica->exclusive_assignment = assignment_id;
  assignment.input->set_bytes(assignment.source ? assignment.source->bytes()
                                                : request.input.bytes());
  if (!assignment.source) {
    start_assignment(assignment_id);
    return;
  }
  assignment.pending_fetches = std::ssize(replica->ranks(dp_rank));
  replica->fetch_input(assignment_id, dp_rank, assignment.source->result_refs());
}

void Router::start_assignment(int64_t assignment_id) {
  const RoutedRequest& request = requests_.at(assignments_.at(assignment_id).request);
  ReplicaCommand command = {.assignment_id = assignment_id,
                            .metadata = request.metadata,
                            .reports = request.reports,
                            .dp_rank = assignments_.at(assignment_id).dp_rank};
  if (request.stage > 0) {
    assignments_.at(assignment_id).replica->send(command);
    return;
  }
  command.names = request.input.names;
  events_.push_back({assignments_.at(assignment_id).request, RouterEvent::Kind::start});
  assignments_.at(assignment_id).replica->send(command, request.input.tensors);
}

void Router::autoscale(int64_t index) {
  StageState& stage = stages_[index];
  int64_t demand = is_backpressured(index) ? 0 : std::ssize(stage.queue);
  for (const ReplicaPointer& replica : stage.replicas) demand += replica->assignments;
  stage.autoscaler.update(stage.config, demand, config_.scale_down_delay);
  // When the stage scales down, its newest replicas are drained, and each is evicted once it holds
  // no buffers.
  for (int64_t at = 0; at < std::ssize(stage.replicas); ++at) {
    stage.replicas[at]->is_draining = at >= stage.autoscaler.target();
  }
  std::erase_if(stage.replicas, [&](const ReplicaPointer& replica) {
    if (!replica->is_draining || replica->leases > 0) return false;
    replica->evict();
    events_.push_back(
        {.value = {concat("a replica of `", stage.config.name, "` is no longer needed.")}});
    return true;
  });
}

}  // namespace rollmesh::serve
