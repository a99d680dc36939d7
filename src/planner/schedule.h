#pragma once

#include "planner/durations.h"

// A graph unrolled into the commands that its nodes would send to workers over a few steps.
namespace rollmesh::planner {

enum class Activity { work, update, reshard, offload, restore };

// A command that occupies a call's workers, or a point in time that other tasks wait for.
struct ScheduledTask {
  static constexpr int no_call = -1;

  int call = no_call;  // an index into `Problem::calls`
  Activity activity = Activity::work;
  int step = 0;
  // Picks the task's length from its call's durations. Null for a task that takes no time.
  double (*seconds)(const CallDurations& durations, int part) = nullptr;
  int part = 0;  // which quarter of the batch it works on
  // Whether the controller sends the command without waiting for it. Its successors are then ready
  // as soon as it is queued, and wait for it only if they need the same workers.
  bool is_async = false;
  // Whether the task only marks a moment, `seconds` after its predecessor began, such as when a
  // quarter of the batch has been generated. A milestone occupies no workers.
  bool is_milestone = false;
  int predecessors = 0;
  std::vector<int> successors;
};

// A schedule holds no times, so all candidate plans with the same graph can share one.
struct Schedule {
  std::vector<ScheduledTask> tasks;
  // A step's time is measured from the end of task `timed_from` to the end of task `timed_to`,
  // which is `timed_steps` steps later. Without `timed_from`, it is measured from time 0.
  std::optional<int> timed_from;
  int timed_to = 0;
  int64_t timed_steps = 1;
};

// The properties of one call of a candidate plan that affect the schedule.
struct CallTraits {
  schema::CallFacts facts;
  // How many quarters of a batch a trainer can work on before the rest has arrived.
  int early_parts = 0;
};

CallTraits find_traits(const PlacedCall& placed, const Workload& workload);

// Walks the problem's graph as the executor would. `traits` has an entry for each of the problem's
// calls. Throws std::invalid_argument if those calls are not the graph's.
Schedule unroll_graph(const Problem& problem, const std::vector<CallTraits>& traits);

}  // namespace rollmesh::planner
