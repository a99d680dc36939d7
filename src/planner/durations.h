#pragma once

#include "planner/candidate_plan.h"
#include "planner/decoding.h"

namespace rollmesh::planner {

// The seconds that one call of a candidate plan takes in each step.
struct CallDurations {
  DecodeTime generation;
  double passes = 0;   // forward passes, and backward passes if it trains
  double finish = 0;   // the work that needs the whole batch, such as the optimiser's
  double fetch = 0;    // fetching the groups from the workers that generated them
  double reshard = 0;  // syncing its copy of the weights
  double offload = 0;  // one offload; restoring takes as long
  // The extra forward passes of a trainer that must score the whole batch before it trains.
  double old_log_probs = 0;

  // The call's time without resharding and offloading.
  [[nodiscard]] double compute_seconds() const {
    return generation.seconds + passes + finish + fetch;
  }
};

// How to predict the time of resharding. `estimated` uses a formula. `listed` adds up the copies
// that `schema::plan_reshard` lists, which is too slow to do for every candidate. It keeps to the
// formula under `shard_weights`, where each receiver copies a slice of every bucket from every
// replica. Those are millions of copies, and they are spread as evenly as the formula assumes.
enum class ReshardTiming { estimated, listed };

// Predicts the durations of each of the candidate's calls, in order.
std::vector<CallDurations> predict_durations(const Problem& problem, const CandidatePlan& candidate,
                                             const LengthDistribution& lengths,
                                             ReshardTiming transfers);

// Returns times that a call of `place_alone` cannot beat in any plan that gives it the same layout
// and memory strategy. Resharding and offloading are left at 0.
CallDurations predict_least_durations(const Problem& problem, const PlacedCall& alone,
                                      const LengthDistribution& lengths);

// Returns the seconds that a step would take if it consisted only of its large matmuls, with no
// overhead of any kind.
double time_bare_matmuls(const SearchSpace& space, const LengthDistribution& lengths);

}  // namespace rollmesh::planner
