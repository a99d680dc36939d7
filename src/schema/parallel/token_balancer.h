#pragma once

#include <algorithm>
#include <vector>

#include "base/integers.h"

namespace rollmesh::schema {

// Balances work over dp replicas by token count. The result depends only on the sequence of token
// counts given to `assign`, and not on timing, so a run is reproducible bit for bit.
class TokenBalancer {
 public:
  explicit TokenBalancer(int64_t replicas) : tokens_(replicas) {}

  // Assigns that many tokens to the replica that has had the fewest, and returns its index.
  int64_t assign(int64_t tokens) {
    const auto lightest = std::ranges::min_element(tokens_);
    *lightest += tokens;
    return lightest - tokens_.begin();
  }

 private:
  std::vector<int64_t> tokens_;
};

}  // namespace rollmesh::schema
