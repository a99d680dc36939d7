#include "planner/placed_call.h"

#include <algorithm>

namespace rollmesh::planner {

int64_t PlacedCall::max_over_stages(int64_t (MemoryModel::*bytes)() const) const {
  int64_t most = 0;
  for (const MemoryModel& memory : memories) most = std::max(most, (memory.*bytes)());
  return most;
}

double PlacedCall::device_load() const {
  return real(peak_bytes) / std::max(1.0, real(device().free_bytes) * usable_share);
}

double PlacedCall::host_load() const {
  return real(host_bytes) / std::max(1.0, device().host_bytes * usable_share);
}

}  // namespace rollmesh::planner
