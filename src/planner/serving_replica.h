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
  int64_t context = 0;                  // the most tokens of a request
  int64_t batch = 0;                    // the most requests at a time
  double cache_share = 1;               // of the memory that is left for the KV cache
  std::optional<int64_t> cache_tokens;  // replaces `cache_share`
};

// Chooses the sizes of a pass and of the KV cache. If the replica does not fit, it throws an
// InputError that says what would.
schema::CallOptions fit_replica(const ServingReplica& replica, const DeviceSpec& device);

}  // namespace rollmesh::planner
