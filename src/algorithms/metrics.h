#pragma once

#include "algorithms/online.h"

namespace rollmesh::algorithms {

// Adds the statistics of a step's samples (reward, length, entropy, KL and staleness) to its
// metrics. `version` is the policy's weight version when the step began. A mean over no samples is
// NaN.
void add_sample_metrics(const OnlineConfig& config, int64_t version, schema::StepRecord& record);

}  // namespace rollmesh::algorithms
