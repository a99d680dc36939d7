#pragma once

#include "algorithms/losses.h"
#include "algorithms/run_callbacks.h"
#include "calls/weight_replica.h"

namespace rollmesh::algorithms {

// Samples and scores. Groups reach `observe` in the order in which they finish.
void evaluate(calls::WeightReplica& sampler, const generate::SamplingParams& sampling,
              const RunCallbacks& front, const std::function<void(schema::Group)>& observe);

// The loss of each group of given samples. Nothing is trained.
std::vector<train::LossStats> measure_losses(calls::WeightReplica& mirror,
                                             const LossConfig& objective,
                                             const std::vector<schema::Group>& groups,
                                             const CancelCheck& check);

}  // namespace rollmesh::algorithms
