#pragma once

#include "algorithms/losses.h"
#include "algorithms/run_callbacks.h"
#include "calls/weight_replica.h"

namespace rollmesh::algorithms {

// Samples completions for every batch and collects their rewards, without training. `on_group` gets
// the groups in the order in which they finish.
void evaluate(calls::WeightReplica& sampler, const generate::SamplingParams& sampling,
              const RunCallbacks& callbacks, const OnGroup& on_group);

// Returns the loss of each group, whose samples come from a data set. No weight changes.
std::vector<train::LossStats> measure_losses(calls::WeightReplica& replica,
                                             const LossConfig& config,
                                             const std::vector<schema::Group>& groups,
                                             const CancelCheck& check);

}  // namespace rollmesh::algorithms
