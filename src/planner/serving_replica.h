#pragma once

#include <optional>

#include "planner/problem.h"

namespace rollmesh::planner {

// One replica of a served language model.
struct ServingReplica {
  schema::ModelSpec model;
  std::vector<schema::ModelSpec> adapters;
  schema::MeshShape shape;
  bool bfloat16 = false;
  int64_t context = 0;                  // the maximum tokens per request
  int64_t batch = 0;                    // the maximum number of concurrent requests on each dp rank
  double cache_share = 1;               // the fraction of the remaining memory for the KV cache
  std::optional<int64_t> cache_tokens;  // overrides `cache_share`
};

// Chooses the token budget of a forward pass and the size of the KV cache. If the replica does not
// fit, throws an InputError that suggests settings which would.
schema::CallOptions fit_replica(const ServingReplica& replica, const DeviceSpec& device);
// Returns the device memory that each worker can spare, beside those `options`, for KV tensors on
// their way from prefill to decode.
int64_t fit_transfers(const ServingReplica& replica, const DeviceSpec& device,
                      const schema::CallOptions& options);

}  // namespace rollmesh::planner
