#pragma once

#include "calls/host.h"
#include "control/pool.h"
#include "kernels/cuda/usage.h"

namespace rollmesh::calls {

// The least that any worker reaches while all are busy, by the names of `kernels::Speeds`. With
// several workers also `sums`, of small tensors per second, and `link`, in bytes per second of a
// reduce-scatter or an all-gather over them all, and `messages`, in bytes per second from one's
// device to the next one's by way of host memory.
std::map<std::string, double> calibrate(control::Pool& pool, bool bfloat16);

// For each worker, how its GPU kernels have run since it last opened its device. Other kernels
// have no entries.
std::vector<kernels::cuda::Usage> count_fast_paths(control::Pool& pool);

control::Calls calibration_calls(Host& host);

}  // namespace rollmesh::calls
