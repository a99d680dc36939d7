#pragma once

#include "calls/host.h"
#include "control/pool.h"

namespace rollmesh::calls {

// The least that any worker reaches while all are busy, by the names of `kernels::Speeds`. With
// several workers also `sums`, of small tensors per second, and `link`, in bytes per second of a
// reduce-scatter or an all-gather over them all.
std::map<std::string, double> calibrate(control::Pool& pool, bool bfloat16);

control::Calls calibration_calls(Host& host);

}  // namespace rollmesh::calls
