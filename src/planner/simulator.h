#pragma once

#include "planner/durations.h"

namespace rollmesh::planner {

enum class Activity { work, update, reshard, offload, restore };

// A command, on the workers of a call.
struct TimelineEvent {
  int call = 0;
  Activity activity = Activity::work;
  int step = 0;
  double start = 0;
  double end = 0;
};

struct Timeline {
  double step_seconds = 0;  // once the run has settled
  std::vector<TimelineEvent> events;
};

// Plays the graph of `algorithms::run_online`, or of `run_offline` if no call generates, for a few
// steps. Commands queue on their workers in the order in which they became ready, and a batch flows
// in a few parts.
Timeline simulate(const CandidatePlan& draft, const std::vector<CallDurations>& durations);

}  // namespace rollmesh::planner
