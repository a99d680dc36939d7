#pragma once

#include <span>
#include <vector>

#include "model/heads/output_head.h"
#include "schema/rollout.h"

namespace rollmesh::train {

// The sample that a scored token belongs to, and the token's index in that sample.
struct TokenOrigin {
  const schema::Sample* sample;
  int64_t index;
};

// The packed tokens of one forward pass, and the tokens that the pass scores. It points into the
// samples, which must outlive it.
struct PackedInput {
  model::PackedBatch packed;
  std::vector<model::ScoredToken> targets;
  std::vector<TokenOrigin> origins;  // one per target
  std::vector<int64_t> data_rows;    // for each segment, its prompt's row in the data file
  int64_t prompts = 0;               // each prompt leaves its recurrent state in a slot of its own

  [[nodiscard]] int64_t size() const { return std::ssize(packed.ids); }
};

using PackedInputs = std::vector<std::shared_ptr<const PackedInput>>;

// The unit of work of the pipeline: the inputs that run forward together, and those that later run
// backward together. Usually both lists are the same single input, which holds whole groups.
//
// A group that exceeds the token budget is split. Its samples are spread over several
// micro-batches, and attend to the prompt's cached keys and values. The prompt is an input of its
// own, which runs forward in the first of those micro-batches and backward in the last.
struct MicroBatch {
  PackedInputs forward;
  PackedInputs backward;
  int64_t prompt_cache_slots = 0;  // the size of a split group's prompt cache, or 0

  // Whether this is the first micro-batch of a split group, which also runs the prompt forward.
  [[nodiscard]] bool has_prompt() const { return forward.size() > 1; }
};

// Packs groups into micro-batches without padding. Each prompt appears once, followed by its
// samples. A sample's last scored token and all later ones are left out, since no target needs
// their outputs.
class Packer {
 public:
  // `max_tokens` is the budget of a micro-batch, including the prompt that it attends to. It is
  // exceeded only by a single sample with its prompt, or by a group that may not be split. Any
  // `in_flight` consecutive micro-batches get separate KV slots. Without `shares_prompts`, each
  // sample follows a copy of its prompt, in the same input. A micro-batch holds at most
  // `max_groups` groups, unless that is 0.
  Packer(int64_t max_tokens, int64_t in_flight, bool may_split = true, bool shares_prompts = true,
         int64_t max_groups = 0)
      : max_tokens_(max_tokens),
        in_flight_(in_flight),
        may_split_(may_split),
        shares_prompts_(shares_prompts),
        max_groups_(max_groups) {}

  // Adds a prompt with its samples, and returns the micro-batches that are now complete.
  std::vector<MicroBatch> add(const schema::Prompt& prompt,
                              std::span<const schema::Sample* const> samples);
  // Returns the partly filled micro-batch, if there is one.
  std::vector<MicroBatch> flush();

 private:
  std::vector<MicroBatch> add_with_prompt_copies(const schema::Prompt& prompt,
                                                 std::span<const schema::Sample* const> samples);
  void split_group(const schema::Prompt& prompt, std::span<const schema::Sample* const> samples,
                   std::vector<MicroBatch>& complete) const;

  int64_t max_tokens_;
  int64_t in_flight_;
  bool may_split_;
  bool shares_prompts_;
  int64_t max_groups_;
  PackedInput current_;  // the input that is being filled
};

}  // namespace rollmesh::train
