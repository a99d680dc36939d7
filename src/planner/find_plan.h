#pragma once

#include "planner/problem.h"
#include "planner/simulator.h"

namespace rollmesh::planner {

struct CallForecast {
  std::string name;
  double seconds = 0;      // of work on one step's rows
  bool is_in_step = true;  // otherwise that work is done before or between steps
  // On its fullest worker, with what the other calls hold there:
  int64_t resident_bytes = 0;
  int64_t peak_bytes = 0;
};

struct Forecast {
  schema::Plan plan;
  std::vector<CallForecast> calls;  // in the problem's order
  Timeline timeline;
  double lower_bound_seconds = 0;
  int64_t pinned_bytes = 0;  // the most host memory that a worker offloads to, if it has a GPU
};

// The fastest plan that fits and keeps the pins. That is the plain one, with a replica on every
// worker, unless another is clearly faster. Throws InputError, with what would help, if none fits.
Forecast find_plan(const Problem& problem);

// A step's seconds if every call has all workers in the same layout, with that tp if it is above 0.
// Nothing if that does not fit.
std::optional<double> time_one_layout(const Problem& problem, int64_t tp);

}  // namespace rollmesh::planner
