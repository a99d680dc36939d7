#pragma once

#include <span>
#include <vector>

#include "schema/model/model_spec.h"
#include "train/packed_input.h"

namespace rollmesh::train {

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

// What the sequences of a micro-batch compute only once, from least to most.
enum class Sharing {
  nothing,   // each sample follows a copy of its prompt
  prompts,   // a group's prompt
  prefixes,  // also any common beginning that `InputBuilder` finds
};

// The most that the model's sequences can share. A recurrent state is kept only where a prompt
// ends.
Sharing find_sharing(const schema::ModelSpec& spec);

struct PackingOptions {
  // The budget of a micro-batch, including the prompt that it attends to. It is exceeded only by a
  // single sample with its prompt, or by a group that may not be split. Samples that share rows
  // still have targets of their own, which take memory too, so the budget also bounds those.
  int64_t max_tokens = 0;
  int64_t in_flight = 1;  // any so many consecutive micro-batches get separate KV slots
  bool may_split = true;
  Sharing sharing = Sharing::prompts;
  int64_t max_groups = 0;  // in a micro-batch, or 0 for any number
};

// Packs groups into micro-batches without padding. Each prompt is followed by its samples. A
// sample's last scored token and all later ones are left out, since no target needs their outputs.
class Packer {
 public:
  using Samples = std::span<const schema::Sample* const>;

  explicit Packer(const PackingOptions& options) : options_(options), current_(make_builder()) {}

  // Adds a prompt with its samples, and returns the micro-batches that are now complete.
  std::vector<MicroBatch> add(const schema::Prompt& prompt, Samples samples);
  // Returns the partly filled micro-batch, if there is one.
  std::vector<MicroBatch> flush();

 private:
  // The samples that share one micro-batch of a split group.
  struct Chunk {
    std::vector<const schema::Sample*> samples;
    int64_t rows = 0;
    int64_t targets = 0;  // those that its rows predict
  };

  [[nodiscard]] InputBuilder make_builder() const {
    return InputBuilder(options_.sharing == Sharing::prefixes);
  }
  // Divides the samples into chunks of at most `limit` rows and targets, or of one sample. A sample
  // without rows is left out.
  [[nodiscard]] std::vector<Chunk> make_chunks(const schema::Prompt& prompt, Samples samples,
                                               int64_t limit) const;
  void append(const schema::Prompt& prompt, Samples samples);
  std::vector<MicroBatch> add_with_prompt_copies(const schema::Prompt& prompt, Samples samples);
  [[nodiscard]] std::vector<MicroBatch> split_group(const schema::Prompt& prompt,
                                                    Samples samples) const;

  PackingOptions options_;
  InputBuilder current_;         // the input that is being filled
  int64_t current_targets_ = 0;  // those that the rows of its samples predict
};

}  // namespace rollmesh::train
