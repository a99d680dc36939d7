#pragma once

#include <algorithm>
#include <vector>

#include "base/integers.h"

namespace rollmesh::schema {

// Gives each piece of work to the replica that has had the fewest tokens. The choice depends on
// the order of the pieces alone, never on timing, so a run repeats bit for bit.
class TokenBalancer {
 public:
  explicit TokenBalancer(int64_t replicas) : tokens_(replicas) {}

  int64_t assign(int64_t tokens) {
    const auto lightest = std::ranges::min_element(tokens_);
    *lightest += tokens;
    return lightest - tokens_.begin();
  }

 private:
  std::vector<int64_t> tokens_;
};

}  // namespace rollmesh::schema
