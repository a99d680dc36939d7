#include "serve/router.h"

#include <algorithm>

namespace rollmesh::serve {

Router::Router(RouterConfig rules) : rules_(std::move(rules)) {
  for (const StageConfig& stage : rules_.stages)
    stages_.push_back({stage, Autoscaler(stage.least)});
}

std::optional<int64_t> Router::submit(Payload input) {
  const int64_t id = next_request_++;
  RoutedRequest& request = requests_[id];
  request.metadata = input.metadata;
  request.input = std::move(input);
  enqueue(id, 0, nullptr);
  dispatch();
  const std::set<int64_t>& queue = stages_.front().queue;
  if (!queue.contains(id) || std::ssize(queue) <= rules_.queue) return id;
  cancel(id);
  return std::nullopt;
}

void Router::cancel(int64_t request) {
  const auto entry = requests_.extract(request);
  if (entry.empty()) return;
  stages_[entry.mapped().stage].queue.erase(request);
  const std::optional<int64_t> visit = entry.mapped().visit;
  if (visit && visits_.at(*visit).awaited == 0) {
    visits_.at(*visit).replica->send({.visit = *visit, .cancels = true});
  }
}

void Router::fail(int64_t id, RouterEvent::Kind kind, const std::string& reason) {
  cancel(id);
  events_.push_back({id, kind, {reason}});
}

void Router::add_replica(int64_t stage, StageProgram program) {
  stages_.at(stage).replicas.push_back(
      std::make_shared<ReplicaHandle>(std::move(program), stage + 1 == std::ssize(stages_)));
  stages_[stage].fault.reset();
  dispatch();
}

void Router::give_up(int64_t stage, const std::string& reason) {
  if (stages_.at(stage).replicas.empty()) stages_[stage].fault = reason;
  dispatch();
}

void Router::advance() {
  for (StageState& stage : stages_) {
    for (const ReplicaPointer& replica : std::vector(stage.replicas)) listen(replica, stage);
  }
  check_deadlines();
  for (int64_t stage = 0; stage < std::ssize(stages_); ++stage) scale(stage);
  dispatch();
}

void Router::listen(const ReplicaPointer& replica, StageState& stage) {
  try {
    while (!replica->is_gone()) {
      std::optional<control::Response> answer = replica->poll();
      if (!answer) break;
      Json& body = answer->value.body;
      if (answer->slot == control::gathered_slot) {
        hear_gathered(visit_of(body.at(0)), body.at(1).get<std::optional<std::string>>());
        continue;
      }
      for (const Json& update : body.at(0)) hear(update, answer->value.tensors);
      const ReplicaStats before = std::exchange(replica->gauges, body.at(1).get<ReplicaStats>());
      stage.busy_seconds += replica->gauges.busy_seconds - before.busy_seconds;
      replica->silence = {};
    }
  } catch (const std::exception& error) {
    lose(replica, error.what());
  }
  if (replica->silence.elapsed() > rules_.step_timeout) {
    lose(replica, concat("a step has taken over ", rules_.step_timeout.count(),
                         " s. --step-timeout sets that limit."));
  }
}

void Router::hear_gathered(int64_t id, const std::optional<std::string>& fault) {
  Assignment& visit = visits_.at(id);
  if (fault) visit.fault = fault;
  if (--visit.awaited > 0) return;
  visit.transfer_seconds = visit.age.seconds();
  // With the source, the sender's buffers go.
  const ReplicaPointer sender = std::exchange(visit.source, nullptr)->replica();
  if (const std::optional<std::string> reason = visit.fault) {
    const int64_t request = close_visit(id).request;
    lose(sender, *reason);
    replay(request, true, *reason);
  } else if (requests_.contains(visit.request)) {
    start(id);
  } else {
    close_visit(id);
  }
}

void Router::hear(ReplicaUpdate update, std::vector<at::Tensor>& tensors) {
  Assignment& visit = visits_.at(update.visit);
  const auto request = requests_.find(visit.request);
  if (update.kind == ReplicaUpdate::Kind::consumed) {
    visit.input.reset();
  } else if (update.kind != ReplicaUpdate::Kind::report) {
    Assignment closed = close_visit(update.visit);
    if (request != requests_.end()) leave(std::move(closed), std::move(update), tensors);
  } else if (request != requests_.end()) {
    if (stages_[visit.stage].rules.resumes) {
      request->second.reports.push_back(update.value);
      request->second.strikes = 0;
      if (visit.replica->lone_visit == update.visit) visit.replica->lone_visit = -1;
    }
    events_.push_back({visit.request, RouterEvent::Kind::report, {std::move(update.value)}});
  }
}

void Router::leave(Assignment visit, ReplicaUpdate update, std::vector<at::Tensor>& tensors) {
  RoutedRequest& request = requests_.at(visit.request);
  const std::string& name = stages_[visit.stage].rules.name;
  const double waiting = request.in_stage.seconds() - visit.transfer_seconds - update.seconds;
  const Json timing = {{"stage", name},
                       {"waiting", std::max(0.0, waiting)},
                       {"transfer", visit.transfer_seconds},
                       {"compute", update.seconds}};
  events_.push_back({visit.request, RouterEvent::Kind::timing, {timing}});
  if (update.kind == ReplicaUpdate::Kind::passed) {
    request.metadata.update(update.value);
    visit.output->set_bytes(update.bytes);
    enqueue(visit.request, visit.stage + 1, std::move(visit.output));
  } else if (update.kind == ReplicaUpdate::Kind::done) {
    Payload output = {std::move(update.value), std::move(update.names)};
    if (!output.names.empty()) output.tensors = std::move(tensors);
    events_.push_back({visit.request, RouterEvent::Kind::done, std::move(output)});
    requests_.erase(visit.request);
  } else if (update.kind == ReplicaUpdate::Kind::refused) {
    fail(visit.request, RouterEvent::Kind::refused, update.value);
  } else {
    fail(visit.request, RouterEvent::Kind::failed,
         concat("`", name, "` failed: ", update.value.get<std::string>()));
  }
}

Router::Assignment Router::close_visit(int64_t id) {
  Assignment visit = std::move(visits_.extract(id).mapped());
  --visit.replica->visits;
  if (visit.replica->lone_visit == id) visit.replica->lone_visit = -1;
  if (const auto request = requests_.find(visit.request); request != requests_.end())
    request->second.visit.reset();
  return visit;
}

void Router::lose(const ReplicaPointer& replica, const std::string& reason) {
  if (replica->is_gone()) return;
  replica->dismiss();
  for (StageState& stage : stages_) {
    if (std::erase(stage.replicas, replica) == 0) continue;
    ++stage.losses;
    events_.push_back(
        {.value = {concat("a replica of `", stage.rules.name, "` is lost: ", reason)}});
  }
  // Transfers from it end by themselves, once their receivers have heard.
  std::vector<int64_t> visits;
  for (const auto& [id, visit] : visits_) {
    if (visit.replica == replica) visits.push_back(id);
  }
  for (const int64_t id : visits) {
    const Assignment visit = close_visit(id);
    replay(visit.request, visit.awaited == 0, reason);
  }
  std::vector<int64_t> orphans;
  for (const auto& [id, request] : requests_) {
    if (request.source && request.source->replica() == replica) orphans.push_back(id);
  }
  for (const int64_t id : orphans) replay(id, false, reason);
}

void Router::replay(int64_t id, bool is_strike, const std::string& reason) {
  const auto found = requests_.find(id);
  if (found == requests_.end()) return;
  RoutedRequest& request = found->second;
  StageState& stage = stages_[request.stage];
  if (is_strike && ++request.strikes > rules_.replays) {
    fail(id, RouterEvent::Kind::failed,
         concat("`", stage.rules.name, "` was lost under this request, which has had ",
                rules_.replays, " replays: ", reason));
    return;
  }
  ++stage.replays;
  stage.queue.erase(id);
  request.metadata = request.input.metadata;
  enqueue(id, 0, nullptr);
}

void Router::check_deadlines() {
  while (!requests_.empty() && requests_.begin()->second.age.elapsed() > rules_.request_timeout) {
    fail(requests_.begin()->first, RouterEvent::Kind::timed_out,
         concat("the request was not done in ", rules_.request_timeout.count(),
                " s. The server's --timeout sets that limit."));
  }
  std::vector<ReplicaPointer> senders;
  for (const auto& [id, visit] : visits_) {
    if (visit.source && visit.age.elapsed() > rules_.transfer_timeout)
      senders.push_back(visit.source->replica());
  }
  for (const ReplicaPointer& sender : senders) {
    lose(sender,
         concat("it has not handed over its tensors in ", rules_.transfer_timeout.count(), " s."));
  }
}

std::vector<StageStatus> Router::status() const {
  std::vector<StageStatus> all;
  for (const StageState& stage : stages_) {
    StageStatus& status = all.emplace_back(StageStatus{stage.scaler.wanted()});
    const auto total = [&](const auto& of) {
      int64_t sum = 0;
      for (const ReplicaPointer& replica : stage.replicas) sum += std::invoke(of, *replica);
      return real(sum);
    };
    for (const ReplicaPointer& replica : stage.replicas) status.meshes.push_back(replica->mesh());
    status.figures = {
        {"replicas", real(std::ssize(stage.replicas))},
        {"queued_requests", real(std::ssize(stage.queue))},
        {"running_requests", total(&ReplicaHandle::visits)},
        {"input_bytes", total(&ReplicaHandle::input_bytes)},
        {"output_bytes", total(&ReplicaHandle::output_bytes)},
        {"buffers", total([](const ReplicaHandle& one) { return one.gauges.results; })},
        {"kv_pages", total([](const ReplicaHandle& one) { return one.gauges.pages; })},
        {"busy_seconds_total", stage.busy_seconds},
        {"lost_replicas_total", real(stage.losses)},
        {"replays_total", real(stage.replays)}};
  }
  return all;
}

}  // namespace rollmesh::serve
