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

// The tokens of one pass, and those that it scores. It points into the samples.
struct Piece {
  model::Packed packed;
  std::vector<model::Target> targets;
  std::vector<Origin> origins;  // one per target

  [[nodiscard]] int64_t size() const { return std::ssize(packed.ids); }
};

// Whole groups in one pass, or one group that is too large for that. Then the trunk is its prompt,
// and its samples pass in branches, which take turns in the slots after the prompt's.
struct MicroBatch {
  Piece trunk;
  std::vector<Piece> branches;

  [[nodiscard]] int64_t slots() const;
};

// Lays groups end to end, each prompt once and its samples after it. Tokens after a sample's last
// scored one are not fed, and nor is that one.
class Packer {
 public:
  // A micro-batch takes more slots than this only if one sample and its prompt do.
  explicit Packer(int64_t max_tokens) : max_tokens_(max_tokens) {}

  // Each returns the micro-batches that are now complete.
  std::vector<MicroBatch> add(const spec::Prompt& prompt, std::span<spec::Sample* const> samples);
  std::vector<MicroBatch> flush();

 private:
  int64_t max_tokens_;
  MicroBatch open_;
};

}  // namespace rollmesh::train
