#pragma once

#include "calls/worker_state.h"
#include "control/worker_group.h"

namespace rollmesh::calls {

// What holds for all of a group's workers.
struct DeviceCapabilities {
  std::string type;  // cpu or cuda
  std::string kernels;
  bool bfloat16_is_faster = false;
  int64_t free_bytes = 0;  // the least
  int64_t efficient_tokens = 0;
  bool is_fused = false;
  bool is_exact = false;
  int64_t host_bytes = 0;  // the least, for what a GPU offloads
};

// Has every worker take its device, and the same kernels: for `auto`, the fastest that they all
// run. Other kernels round otherwise, so a sample would depend on the worker that drew it.
DeviceCapabilities open_devices(const control::WorkerGroup& everyone, const std::string& device,
                                const std::string& kernels);

control::CommandHandlers device_handlers(WorkerState& host);

}  // namespace rollmesh::calls
