#pragma once

#include "planner/candidate_plan.h"
#include "planner/decoding.h"

namespace rollmesh::planner {

// What one call of a draft takes in a step, in seconds.
struct CallDurations {
  DecodeTime generation;
  double passes = 0;   // scoring, or forward and backward
  double finish = 0;   // of all its updates
  double fetch = 0;    // of the groups, from the workers that made them
  double reshard = 0;  // of its copy
  double offload = 0;  // each way
  // The extra forward passes of a trainer that must score the whole batch before it trains.
  double old_log_probs = 0;

  [[nodiscard]] double work() const { return generation.seconds + passes + finish + fetch; }
};

// Resharding is priced by an estimate of who lacks what, or from the transfer lists themselves,
// which take too long to make for every draft.
enum class Transfers { estimated, listed };

std::vector<CallDurations> measure_calls(const Problem& problem, const CandidatePlan& draft,
                                         const LengthDistribution& lengths, Transfers transfers);

// No draft of the space has a shorter step.
double lower_bound(const SearchSpace& space, const LengthDistribution& lengths);

}  // namespace rollmesh::planner
