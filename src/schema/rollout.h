#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/integers.h"
#include "schema/sampling_mask.h"

// The items that flow between calls.
namespace rollmesh::schema {

using TokenId = std::int32_t;

struct Prompt {
  int64_t row = 0;  // in the data file
  std::vector<TokenId> tokens;
};

enum class FinishReason { stop, length };

// One completion. Each vector that is filled has an entry per token.
struct Sample {
  std::vector<TokenId> tokens;
  std::vector<bool> mask;                    // whether the token counts in the loss
  std::vector<float> log_probs;              // the sampler's
  std::vector<int64_t> versions;             // of the weights that drew it
  std::vector<SamplingMask> sampling_masks;  // empty without top-k and top-p
  FinishReason finish = FinishReason::length;

  // What later calls say of it:
  std::optional<double> reward;  // a sample without one is left out of baseline and loss
  std::vector<float> reference_log_probs;
  double reference_sum = 0;   // of those, which is all that a loss on pairs reads
  std::vector<float> values;  // the critic's, before each token
  std::vector<float> returns;
  std::vector<float> advantages;  // empty if every token has `advantage`
  double advantage = 0;           // or else their mean
  // The trainers' outputs before the step's first update. They are filled only on kernels that are
  // not exact, and only where they are needed after the weights have changed or before training.
  std::vector<float> old_log_probs;
  std::vector<float> old_values;

  [[nodiscard]] bool was_sampled_by(int64_t version) const {
    return !versions.empty() && versions.front() == version;
  }
  // Under the weights that drew it: the trainer's if there are any, and otherwise the sampler's.
  [[nodiscard]] const std::vector<float>& policy_log_probs() const {
    return old_log_probs.empty() ? log_probs : old_log_probs;
  }
  [[nodiscard]] double advantage_at(std::size_t index) const {
    return advantages.empty() ? advantage : advantages[index];
  }
};

// Names a result that a worker holds.
struct ResultHandle {
  int64_t worker = 0;
  int64_t id = 0;
};

// The worker keeps the result while a copy of this lives.
using ResultRef = std::shared_ptr<const ResultHandle>;

// One prompt's samples, or a pair with the preferred one first.
struct Group {
  int64_t step = 0;
  int64_t index = 0;       // of the prompt in its batch
  int64_t batch_size = 0;  // so that a consumer knows when the step is complete
  int64_t spare = 0;       // how many of the batch's groups, the last ones, are not trained on
  Prompt prompt;
  std::vector<Sample> samples;
  double generate_seconds = 0;  // since the batch's previous group was done
  ResultRef
      on_worker;  // if set, consumers get the sampler's part from there, and `kept` is empty here

  [[nodiscard]] bool is_spare() const { return spare > 0 && index >= batch_size - spare; }
  [[nodiscard]] int64_t count_tokens() const {
    int64_t tokens = std::ssize(prompt.tokens);
    for (const Sample& sample : samples) tokens += std::ssize(sample.tokens);
    return tokens;
  }
};

struct Batch {
  int64_t step = 0;
  std::vector<Group> groups;  // with no samples, if those are to be drawn
};

// What a sample has said since it was last answered. It waits for the answer.
struct Turn {
  int64_t step = 0;
  int64_t row = 0;
  int64_t sample = 0;
  std::vector<TokenId> tokens;
};

// A number for each token of each sample of a group: 0 outside the mask.
using Scores = std::vector<std::vector<float>>;

using Metrics = std::map<std::string, double>;

// All that a step did.
struct StepRecord {
  int64_t step = 0;
  std::vector<Group> groups;
  Metrics metrics;
};

// The names of the edges that carry them.
namespace items {
inline constexpr const char* batch = "batch";
inline constexpr const char* group = "group";
inline constexpr const char* record = "record";
inline constexpr const char* turn = "turn";
inline constexpr const char* train_permit = "leave";  // no value: leave to train on one more batch
inline constexpr const char* sampled = "sampled";     // no value: a batch has been
inline constexpr const char* weights = "weights";     // no value: leave to sample one more batch
}  // namespace items

}  // namespace rollmesh::schema
