#include "planner/simulator.h"

#include <algorithm>
#include <mutex>
#include <queue>

namespace rollmesh::planner {
namespace {

// Tracks when each call's workers next become free. Calls that share a worker take turns.
class WorkerQueues {
 public:
  explicit WorkerQueues(const std::vector<PlacedCall>& calls)
      : calls_(calls), overlaps_(calls.size() * calls.size()), free_at_(calls.size()) {
    std::size_t pair = 0;
    for (const PlacedCall& first : calls) {
      for (const PlacedCall& second : calls)
        overlaps_[pair++] = first.worker_set().count_shared(second.worker_set()) > 0;
    }
  }

  // Queues a command that is ready at time `ready`, and returns when it starts.
  double occupy(const ScheduledTask& task, double ready, double seconds) {
    // Resharding takes the senders as well as the receivers.
    const int sender =
        task.activity == Activity::reshard ? calls_[task.call].weight_source : task.call;
    const double start = std::max({ready, free_at_[task.call], free_at_[sender]});
    const std::size_t count = calls_.size();
    for (std::size_t other = 0; other < count; ++other) {
      if (overlaps_[(task.call * count) + other] || overlaps_[(sender * count) + other])
        free_at_[other] = std::max(free_at_[other], start + seconds);
    }
    return start;
  }

 private:
  const std::vector<PlacedCall>& calls_;
  std::vector<bool> overlaps_;  // for each pair of calls, whether they share a worker
  std::vector<double> free_at_;
};

struct TaskState {
  int finished_predecessors = 0;
  double ready = 0;
  double end = 0;
};

}  // namespace

const Schedule& Simulator::find_schedule(const CandidatePlan& candidate) const {
  std::vector<CallTraits> traits;
  traits.reserve(candidate.calls().size());
  std::string key;
  for (const PlacedCall& placed : candidate.calls()) {
    const auto [facts, early_parts] = traits.emplace_back(find_traits(placed, problem_.workload));
    const auto [offloads, reads_copy, is_exact] = facts;
    key += {static_cast<char>(offloads), static_cast<char>(reads_copy), static_cast<char>(is_exact),
            static_cast<char>(early_parts)};
  }
  {
    const std::shared_lock lock(mutex_);
    if (const auto found = schedules_.find(key); found != schedules_.end()) return found->second;
  }
  const std::unique_lock lock(mutex_);
  return schedules_.try_emplace(std::move(key), unroll_graph(problem_, traits)).first->second;
}

Timeline Simulator::run(const CandidatePlan& candidate,
                        const std::vector<CallDurations>& durations) const {
  const Schedule& schedule = find_schedule(candidate);
  WorkerQueues workers(candidate.calls());
  std::vector<TaskState> states(schedule.tasks.size());
  Timeline timeline;
  timeline.events.reserve(states.size());
  using Entry = std::pair<double, int>;  // when a task is ready, and its index
  std::priority_queue<Entry, std::vector<Entry>, std::greater<>> queue;
  queue.emplace(0, 0);  // every other task follows from the first
  while (!queue.empty()) {
    const auto [ready, index] = queue.top();
    queue.pop();
    const ScheduledTask& task = schedule.tasks[index];
    const double seconds =
        task.seconds == nullptr ? 0 : task.seconds(durations[task.call], task.part);
    double start = ready;
    if (seconds > 0 && !task.is_milestone) {
      start = workers.occupy(task, ready, seconds);
      timeline.events.push_back({task.call, task.activity, task.step, start, start + seconds});
    }
    const double end = states[index].end = start + seconds;
    const double done = task.is_async ? ready : end;
    for (const int successor : task.successors) {
      const ScheduledTask& next = schedule.tasks[successor];
      TaskState& state = states[successor];
      state.ready = std::max(state.ready, next.is_milestone ? start : done);
      if (++state.finished_predecessors == next.predecessors) queue.emplace(state.ready, successor);
    }
  }
  const double from = schedule.timed_from ? states[*schedule.timed_from].end : 0;
  timeline.step_seconds = (states[schedule.timed_to].end - from) / real(schedule.timed_steps);
  return timeline;
}

}  // namespace rollmesh::planner
