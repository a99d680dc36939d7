#pragma once

#include <optional>

#include "planner/problem.h"

namespace rollmesh::planner {

// One replica of a served language model.
struct ServingReplica {
  schema::ModelSpec model;
  std::vector<schema::ModelSpec> adapters;
  schema::CallOptions layout;  // pp and tp
  bool bfloat16 = false;
  int64_t context = 0;  // a request's most tokens
  int64_t batch = 0;
  double cache_share = 1;               // of the memory that the rest leaves
  std::optional<int64_t> cache_tokens;  // in place of that
};

// Adds the sizes of a pass and of the KV cache. If it does not fit, InputError says what would.
schema::CallOptions fit_replica(const ServingReplica& replica, const DeviceSpec& device);

}  // namespace rollmesh::planner
