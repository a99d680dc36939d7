#include <algorithm>

#include "serve/router.h"

// The half of the router that decides where requests go, and how many replicas there are.
namespace rollmesh::serve {
namespace {

// A request under which this many were lost may be the cause. It runs alone, and takes no others
// down with it.
constexpr int64_t suspect_strikes = 2;

}  // namespace

void Router::enqueue(int64_t id, int64_t stage, std::shared_ptr<const BufferLease> source) {
  RoutedRequest& request = requests_.at(id);
  request.stage = stage;
  request.source = std::move(source);
  request.in_stage = {};
  stages_[stage].queue.insert(id);
  const int64_t bytes = request.source ? request.source->bytes() : request.input.bytes();
  if (bytes > rules_.buffer_bytes) {
    fail(id, RouterEvent::Kind::refused,
         concat("the request's tensors for `", stages_[stage].rules.name, "` take ", bytes,
                " bytes, but a replica's buffers hold ", rules_.buffer_bytes,
                ". Ask for less, or raise the server's --buffer-mib."));
  }
}

void Router::dispatch() {
  // From the end, where room is made for the stages before.
  for (int64_t index = std::ssize(stages_) - 1; index >= 0; --index) {
    StageState& stage = stages_[index];
    while (stage.fault && stage.replicas.empty() && !stage.queue.empty()) {
      fail(*stage.queue.begin(), RouterEvent::Kind::unavailable, stage.fault.value_or(""));
    }
    while (!stage.queue.empty() && !is_held_up(index)) {
      const ReplicaPointer replica = choose(stage, requests_.at(*stage.queue.begin()));
      if (!replica) break;
      open_visit(stage.queue.extract(stage.queue.begin()).value(), replica);
    }
  }
}

bool Router::is_held_up(int64_t stage) const {
  if (stage + 1 == std::ssize(stages_)) return false;
  const StageState& next = stages_[stage + 1];
  return std::ssize(next.queue) > next.rules.batch * next.rules.most;
}

Router::ReplicaPointer Router::choose(const StageState& stage, const RoutedRequest& request) const {
  const bool is_central = rules_.dispatch == DispatchPolicy::central;
  const int64_t places = request.strikes >= suspect_strikes
                             ? 1
                             : stage.rules.batch + (is_central ? stage.rules.ahead : 0);
  const int64_t bytes = request.source ? request.source->bytes() : request.input.bytes();
  const auto rank = [&](const ReplicaHandle& replica) {
    return std::pair(is_central ? replica.visits : 0, replica.newest_visit);
  };
  ReplicaPointer best;
  for (const ReplicaPointer& replica : stage.replicas) {
    const bool has_room = replica->visits < places && replica->lone_visit < 0 &&
                          replica->input_bytes + bytes <= rules_.buffer_bytes &&
                          replica->output_bytes < rules_.buffer_bytes;
    if (has_room && !replica->is_draining && (!best || rank(*replica) < rank(*best)))
      best = replica;
  }
  return best;
}

void Router::open_visit(int64_t id, const ReplicaPointer& replica) {
  RoutedRequest& request = requests_.at(id);
  const int64_t number = next_visit_++;
  Assignment& visit = visits_[number] = {
      .request = id,
      .stage = request.stage,
      .replica = replica,
      .input =
          std::make_unique<BufferLease>(replica, input_of(number), &ReplicaHandle::input_bytes),
      .output =
          std::make_unique<BufferLease>(replica, output_of(number), &ReplicaHandle::output_bytes),
      .source = std::move(request.source)};
  request.visit = number;
  ++replica->visits;
  replica->newest_visit = number;
  if (request.strikes >= suspect_strikes) replica->lone_visit = number;
  visit.input->set_bytes(visit.source ? visit.source->bytes() : request.input.bytes());
  if (!visit.source) {
    start(number);
    return;
  }
  visit.awaited = std::ssize(replica->mesh());
  replica->gather(number, visit.source->handles());
}

void Router::start(int64_t visit) {
  const RoutedRequest& request = requests_.at(visits_.at(visit).request);
  ReplicaCommand order = {.visit = visit, .metadata = request.metadata, .reports = request.reports};
  if (request.stage > 0) {
    visits_.at(visit).replica->send(order);
    return;
  }
  order.names = request.input.names;
  events_.push_back({visits_.at(visit).request, RouterEvent::Kind::start});
  visits_.at(visit).replica->send(order, request.input.tensors);
}

void Router::scale(int64_t index) {
  StageState& stage = stages_[index];
  int64_t demand = is_held_up(index) ? 0 : std::ssize(stage.queue);
  for (const ReplicaPointer& replica : stage.replicas) demand += replica->visits;
  stage.scaler.update(stage.rules, demand, rules_.idle);
  // The newest go first.
  for (int64_t at = 0; at < std::ssize(stage.replicas); ++at) {
    stage.replicas[at]->is_draining = at >= stage.scaler.wanted();
  }
  std::erase_if(stage.replicas, [&](const ReplicaPointer& replica) {
    if (!replica->is_draining || replica->lots > 0) return false;
    replica->dismiss();
    events_.push_back(
        {.value = {concat("a replica of `", stage.rules.name, "` is no longer needed.")}});
    return true;
  });
}

}  // namespace rollmesh::serve
