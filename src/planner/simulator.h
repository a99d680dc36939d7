#pragma once

#include <shared_mutex>
#include <unordered_map>

#include "planner/schedule.h"

namespace rollmesh::planner {

// A span of time in which a command occupies a call's workers.
struct TimelineEvent {
  int call = 0;  // an index into `Problem::calls`
  Activity activity = Activity::work;
  int step = 0;
  double start = 0;
  double end = 0;
};

struct Timeline {
  double step_seconds = 0;  // in the steady state
  std::vector<TimelineEvent> events;
};

// Times a few steps of the problem's graph under a candidate plan. Commands queue on their workers
// in the order in which they become ready, and a batch flows through the graph in quarters. One
// simulator may be used by several threads at once.
class Simulator {
 public:
  explicit Simulator(const Problem& problem) : problem_(problem) {}

  [[nodiscard]] Timeline run(const CandidatePlan& candidate,
                             const std::vector<CallDurations>& durations) const;

 private:
  // A search tries very many candidates, but they have few distinct graphs. Each is unrolled once.
  [[nodiscard]] const Schedule& find_schedule(const CandidatePlan& candidate) const;

  const Problem& problem_;
  mutable std::shared_mutex mutex_;
  mutable std::unordered_map<std::string, Schedule> schedules_;  // by the bytes of the CallTraits
};

}  // namespace rollmesh::planner
