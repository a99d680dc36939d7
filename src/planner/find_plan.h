#pragma once

#include "planner/problem.h"
#include "planner/simulator.h"

namespace rollmesh::planner {

struct CallForecast {
  std::string name;
  double seconds = 0;      // how long the call works on one batch
  bool is_in_step = true;  // false for a call that runs before or between steps
  // The memory in use on the call's fullest worker, including what other calls hold there.
  int64_t resident_bytes = 0;
  int64_t peak_bytes = 0;
  bool cuts_sequences = false;  // whether the longest sequence runs in chunks
};

struct Forecast {
  schema::Plan plan;
  std::vector<CallForecast> calls;  // in the order of `Problem::calls`
  Timeline timeline;
  double lower_bound_seconds = 0;  // no plan is predicted to have a shorter step
  int64_t host_bytes = 0;  // the most host memory that a GPU worker needs for what it offloads
};

// Returns the fastest plan that the search finds among those that fit in memory and keep the user's
// pinned settings. The default plan, plain data parallelism over all workers, is kept unless
// another is clearly faster. If no plan fits, throws an InputError that lists the changes which
// would help.
Forecast find_plan(const Problem& problem);

// Forecasts the plan that the problem's pinned settings describe, with the default for whatever
// they leave open. There is no search and no lower bound. If the plan does not fit, throws an
// InputError without looking for remedies.
Forecast simulate_plan(const Problem& problem);

// Returns the predicted step time of the best plan in which every call that is not pinned runs on
// all workers with the same pp, cp, tp and ep, or nothing if no such plan fits. If `tp` is above 0,
// only that tp is tried.
std::optional<double> time_one_layout(const Problem& problem, int64_t tp);

}  // namespace rollmesh::planner
