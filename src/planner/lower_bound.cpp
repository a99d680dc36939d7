#include "planner/lower_bound.h"

#include <algorithm>
#include <set>

#include "planner/schedule.h"

// Each call is timed by itself, in every layout and memory strategy. A step is at least as long as
// each of these, which are all sums with one term for each call:
//
// - the mean over the workers of their work, since the calls on a worker take turns;
// - the work of any one call;
// - generation, and then the work of any one call that waits for generation to end;
// - generation, and then the mean over the workers of all the work that waits for it.
//
// So it is also at least a weighted mean of the first and any other. In such a mean, each call can
// take its best layout whatever the others take (a Lagrangian relaxation). The weights keep a call
// from counting as both fast on many workers and efficient on few.
namespace rollmesh::planner {
namespace {

constexpr int weight_steps = 32;
// The simulator adds the same times in another order.
constexpr double rounding_margin = 1e-9;

// The seconds of one call's work in a step, under one layout and memory strategy.
struct CallWork {
  double cluster_share = 0;  // the fraction of the cluster's FLOP/s that its workers have
  double seconds = 0;
  double generating = 0;  // until the step's last group is generated; 0 for other calls
  double waiting = 0;     // the part of `seconds` that cannot begin before that
};

// Marks the tasks that directly or indirectly wait for task `first`.
std::vector<bool> mark_successors(const Schedule& schedule, std::size_t first) {
  std::vector<bool> marks(schedule.tasks.size());
  for (std::size_t task = first; task < marks.size(); ++task) {
    if (task != first && !marks[task]) continue;
    for (const int successor : schedule.tasks[task].successors) marks[successor] = true;
  }
  return marks;
}

// The work that falls within the timed steps under any plan. Offloading, resharding and inexact
// kernels only add tasks and waits to a graph, so this uses the graph that has none of them.
class TimedWork {
 public:
  TimedWork(const Problem& problem, int early_parts)
      : schedule_(unroll_graph(
            problem, std::vector(problem.calls.size(), CallTraits{.early_parts = early_parts}))),
        is_timed_(schedule_.tasks.size()),
        is_waiting_(schedule_.tasks.size()) {
    const std::vector<ScheduledTask>& tasks = schedule_.tasks;
    is_timed_[schedule_.timed_to] = true;
    for (int task = schedule_.timed_to - 1; task >= 0; --task) {
      is_timed_[task] = std::ranges::any_of(
          tasks[task].successors, [&](int successor) -> bool { return is_timed_[successor]; });
    }
    if (schedule_.timed_from) {
      const std::vector<bool> is_later = mark_successors(schedule_, *schedule_.timed_from);
      for (std::size_t task = 0; task < tasks.size(); ++task)
        is_timed_[task] = is_timed_[task] && is_later[task];
      return;  // Stale sampling overlaps with all other work.
    }
    const auto generated = std::ranges::find_if(tasks, [](const ScheduledTask& task) {
      return task.is_milestone && task.part == DecodeTime::parts - 1;
    });
    is_waiting_ = mark_successors(schedule_, generated - tasks.begin());
  }

  [[nodiscard]] CallWork add_up(int call, const CallDurations& durations) const {
    CallWork work = {.generating = durations.generation.ready.back()};
    for (std::size_t index = 0; index < schedule_.tasks.size(); ++index) {
      const ScheduledTask& task = schedule_.tasks[index];
      if (task.call != call || task.is_milestone || !is_timed_[index]) continue;
      const double seconds = task.seconds(durations, task.part) / real(schedule_.timed_steps);
      work.seconds += seconds;
      if (is_waiting_[index]) work.waiting += seconds;
    }
    return work;
  }

 private:
  Schedule schedule_;
  std::vector<bool> is_timed_;
  std::vector<bool> is_waiting_;
};

double find_cluster_share(const Cluster& cluster, const WorkerSet& workers) {
  double own = 0;
  double all = 0;
  Range ranks;
  for (const auto& [device, count, size] : cluster) {
    ranks = {ranks.end(), count * size};
    all += device.flops * real(ranks.size);
    for (const Range& run : workers.runs) own += device.flops * real(intersect(run, ranks).size);
  }
  return own / all;
}

std::vector<CallWork> list_work(const SearchSpace& space, int call,
                                const LengthDistribution& lengths,
                                std::map<int, TimedWork>& timed_by_early_parts) {
  const Problem& problem = space.problem();
  std::vector<MemoryStrategy> strategies =
      list_strategies(problem, problem.calls[call], /*uses_host=*/true);
  // Offloading and smaller passes only make room for other calls.
  std::erase_if(strategies, [offload = strategies.front().offload](const MemoryStrategy& strategy) {
    return strategy.offload != offload || strategy.micro_batch_divisor > 1;
  });
  std::vector<CallWork> listed;
  std::set<std::array<int64_t, 7>> seen;
  for (const CallLayout& layout : space.layouts(call)) {
    // Among identical nodes, it does not matter which of them a layout takes.
    const WorkerSet& workers = *layout.worker_set;
    if (problem.cluster.size() == 1 &&
        !seen.insert({workers.size(), workers.per_node, workers.node < 0 ? 1 : 0, layout.pp,
                      layout.tp, layout.ep, layout.cp})
             .second)
      continue;
    for (const MemoryStrategy& strategy : strategies) {
      const PlacedCall alone = place_alone(space, call, layout, strategy);
      const int early_parts = find_traits(alone, problem.workload).early_parts;
      const TimedWork& timed =
          timed_by_early_parts.try_emplace(early_parts, problem, early_parts).first->second;
      listed.push_back(timed.add_up(call, predict_least_durations(problem, alone, lengths)));
      listed.back().cluster_share = find_cluster_share(problem.cluster, workers);
    }
  }
  return listed;
}

// Returns the best bound from a weighted mean of the workers' mean work and another sum, to which a
// call adds `term(call, work)`.
template <class Term>
double relax(const std::vector<std::vector<CallWork>>& calls, const Term& term) {
  double bound = 0;
  for (int step = 0; step <= weight_steps; ++step) {
    const double weight = real(step) / weight_steps;
    double sum = 0;
    for (std::size_t call = 0; call < calls.size(); ++call) {
      double least = std::numeric_limits<double>::infinity();
      for (const CallWork& work : calls[call]) {
        least = std::min(least, ((1 - weight) * work.cluster_share * work.seconds) +
                                    (weight * term(call, work)));
      }
      sum += least;
    }
    bound = std::max(bound, sum);
  }
  return bound;
}

}  // namespace

double lower_bound(const SearchSpace& space, const LengthDistribution& lengths) {
  std::map<int, TimedWork> timed_by_early_parts;
  std::vector<std::vector<CallWork>> calls;
  for (int call = 0; call < space.calls(); ++call)
    calls.push_back(list_work(space, call, lengths, timed_by_early_parts));
  double bound = relax(calls, [](std::size_t /*call*/, const CallWork& work) {
    return work.generating + (work.cluster_share * work.waiting);
  });
  for (std::size_t chosen = 0; chosen < calls.size(); ++chosen) {
    const auto by_itself = [&](std::size_t call, const CallWork& work) {
      return call == chosen ? work.seconds : 0;
    };
    const auto after_generation = [&](std::size_t call, const CallWork& work) {
      return work.generating + (call == chosen ? work.waiting : 0);
    };
    bound = std::max({bound, relax(calls, by_itself), relax(calls, after_generation)});
  }
  return bound * (1 - rounding_margin);
}

}  // namespace rollmesh::planner
