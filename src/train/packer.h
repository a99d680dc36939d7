#pragma once

#include <span>
#include <vector>

#include "model/head.h"
#include "spec/rollout.h"

namespace rollmesh::train {

struct Origin {
  spec::Sample* sample;
  int64_t index;  // of the token
};

// The tokens of one forward pass, and those that it scores. It points into the samples.
struct MicroBatch {
  model::Packed packed;
  std::vector<model::Target> targets;
  std::vector<Origin> origins;  // one per target
};

// Lays groups end to end, each prompt once and its samples after it. Tokens after a sample's last
// scored one are not fed, and nor is that one.
class Packer {
 public:
  explicit Packer(int64_t max_tokens) : max_tokens_(max_tokens) {}

  // Returns the micro-batches that are now full. A group is cut, and its prompt repeated, only if
  // it would not fit an empty one.
  std::vector<MicroBatch> add(const spec::Prompt& prompt, std::span<spec::Sample* const> samples);
  std::vector<MicroBatch> flush();

 private:
  [[nodiscard]] bool has_room(int64_t tokens) const;
  Range feed(std::span<const spec::Token> tokens, const Range* prefix);

  int64_t max_tokens_;
  MicroBatch open_;
};

}  // namespace rollmesh::train
