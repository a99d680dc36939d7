#pragma once

#include <optional>

#include "plan/problem.h"

namespace rollmesh::plan {

// One replica of a served language model.
struct Replica {
  spec::Model model;
  std::vector<spec::Model> adapters;
  spec::Layout layout;  // pp and tp
  bool bfloat16 = false;
  int64_t context = 0;  // a request's most tokens
  int64_t batch = 0;
  double cache_share = 1;               // of the memory that the rest leaves
  std::optional<int64_t> cache_tokens;  // in place of that
};

// Adds the sizes of a pass and of the KV cache. If it does not fit, InputError says what would.
spec::Layout fit_replica(const Replica& replica, const Device& device);

}  // namespace rollmesh::plan
