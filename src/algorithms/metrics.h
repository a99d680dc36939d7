#pragma once

#include "spec/rollout.h"

namespace rollmesh::algorithms {

// Adds what a step's samples say to its metrics. A mean over no sample is NaN.
void measure_samples(spec::Record& record);

}  // namespace rollmesh::algorithms
