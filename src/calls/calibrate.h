#pragma once

#include "calls/worker_state.h"
#include "control/worker_pool.h"
#include "kernels/cuda/usage.h"

namespace rollmesh::calls {

// The least that any worker reaches while all are busy, by the names of `kernels::DeviceSpeeds`.
// With several workers also `sums`, of small tensors per second, and `link`, in bytes per second of
// a reduce-scatter or an all-gather over them all, and `messages`, in bytes per second from one's
// device to the next one's by way of host memory.
std::map<std::string, double> calibrate(control::WorkerPool& pool, bool bfloat16);

// For each worker, how its GPU kernels have run since it last opened its device. Other kernels
// have no entries.
std::vector<kernels::cuda::Usage> count_fast_paths(control::WorkerPool& pool);

control::CommandHandlers calibration_handlers(WorkerState& host);

}  // namespace rollmesh::calls
