#pragma once

#include "algorithms/online.h"

namespace rollmesh::algorithms {

// Adds what a step's samples say to its metrics. `version` is that of the weights that it began
// with. A mean over no sample is NaN.
void measure_samples(const OnlineConfig& settings, int64_t version, schema::StepRecord& record);

}  // namespace rollmesh::algorithms
