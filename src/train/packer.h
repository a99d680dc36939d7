#pragma once

#include <span>
#include <vector>

#include "model/heads/output_head.h"
#include "schema/rollout.h"

namespace rollmesh::train {

struct TokenOrigin {
  const schema::Sample* sample;
  int64_t index;  // of the token
};

// The tokens of one pass, and those that it scores. It points into the samples.
struct PackedInput {
  model::PackedBatch packed;
  std::vector<model::ScoredToken> targets;
  std::vector<TokenOrigin> origins;  // one per target

  [[nodiscard]] int64_t size() const { return std::ssize(packed.ids); }
};

using PackedInputs = std::vector<std::shared_ptr<const PackedInput>>;

// What goes forward through the stages together, and later back. Most are one piece of whole
// groups.
//
// A group that is too large for that is cut: its samples pass in a piece per micro-batch, and read
// its prompt's keys. The prompt goes forward before the first of them, and back after the last.
struct MicroBatch {
  PackedInputs forward;
  PackedInputs backward;
  int64_t shared_slots = 0;  // for the keys of a cut group

  [[nodiscard]] bool has_prompt() const { return forward.size() > 1; }
};

// Lays groups end to end, each prompt once and its samples after it. Tokens after a sample's last
// scored one are not fed, and nor is that one.
class Packer {
 public:
  // A piece and its prompt have more than `max_tokens` only if one sample and its prompt do, or a
  // group that it may not cut. Any
  // `in_flight` micro-batches in a row have slots of their own.
  Packer(int64_t max_tokens, int64_t in_flight, bool may_cut = true)
      : max_tokens_(max_tokens), in_flight_(in_flight), may_cut_(may_cut) {}

  // Each returns the micro-batches that are now complete.
  std::vector<MicroBatch> add(const schema::Prompt& prompt,
                              std::span<const schema::Sample* const> samples);
  std::vector<MicroBatch> flush();

 private:
  void cut(const schema::Prompt& prompt, std::span<const schema::Sample* const> samples,
           std::vector<MicroBatch>& complete) const;

  int64_t max_tokens_;
  int64_t in_flight_;
  bool may_cut_;
  PackedInput open_;
};

}  // namespace rollmesh::train
