#pragma once

#include "planner/search_space.h"

namespace rollmesh::planner {

// The fraction of free memory that a plan may use. The remainder is left for fragmentation, the
// tokenizer and reward functions.
inline constexpr double usable_share = 0.9;

// One call of a candidate plan: where it runs, its options, and the memory that it needs.
struct PlacedCall {
  const ModelCall* call;
  CallLayout layout;
  int micro_batch_divisor = 1;  // see `MemoryStrategy`
  int weight_source = -1;       // the index of the training call whose weights it reads, or -1
  bool shares_weights = false;  // whether it reads those weights in place, without a copy
  schema::MeshShape shape;
  schema::CallOptions options;
  std::vector<MemoryModel> memories;  // one for each stage group of its model
  // The memory on the call's fullest worker, including what other calls keep there.
  // `resident_bytes` leaves out the call's activations and KV cache, and `peak_bytes` includes
  // them.
  int64_t resident_bytes = 0;
  int64_t peak_bytes = 0;
  int64_t host_bytes = 0;  // a worker's host memory, for all calls that offload something
  bool cuts_sequences = false;

  [[nodiscard]] const WorkerSet& worker_set() const { return *layout.worker_set; }
  [[nodiscard]] schema::Placement placement() const {
    return {{worker_set().workers, shape}, options};
  }
  [[nodiscard]] const DeviceSpec& device() const { return layout.worker_set->device; }
  // Returns the largest value of a `MemoryModel` figure over the call's pipeline stages.
  [[nodiscard]] int64_t max_over_stages(int64_t (MemoryModel::*bytes)() const) const;
  // The fractions of the usable device memory and host memory that the call needs.
  [[nodiscard]] double device_load() const;
  [[nodiscard]] double host_load() const;
};

}  // namespace rollmesh::planner
