#pragma once

#include <map>
#include <span>
#include <vector>

#include "schema/rollout.h"

namespace rollmesh::train {

// Finds the KV slots that already hold the beginning of a sequence.
class PrefixIndex {
 public:
  // A shorter match would save little, and cut attention's keys into more runs.
  static constexpr int64_t min_tokens = 8;

  // `slots` are runs that hold `tokens`, in order of position.
  void add(std::span<const schema::TokenId> tokens, const std::vector<Range>& slots);
  // Returns the runs of slots for the longest beginning that `tokens` has in common with an added
  // sequence, or nothing if that has fewer than `min_tokens`.
  [[nodiscard]] std::vector<Range> find(std::span<const schema::TokenId> tokens) const;

 private:
  std::map<std::vector<schema::TokenId>, std::vector<Range>> slots_;
};

}  // namespace rollmesh::train
