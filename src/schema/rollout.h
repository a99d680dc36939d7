#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/error.h"
#include "base/integers.h"
#include "schema/sampling_mask.h"

// The data that flows between the calls of a training step: prompts, samples, groups and records.
namespace rollmesh::schema {

using TokenId = std::int32_t;

// Identifies a result that is stored on a worker.
struct ResultHandle {
  int64_t worker = 0;
  int64_t id = 0;
};

// A reference to a stored result. The worker keeps the result while any copy of the reference
// lives.
using ResultRef = std::shared_ptr<const ResultHandle>;

// A run of placeholder tokens whose embeddings a vision tower gives. An image that is cut into
// tiles has a span for each tile.
struct ImageSpan {
  Range tokens;               // positions in the sequence
  int64_t key = 0;            // a hash of the image, by which caches tell images apart
  int64_t first_feature = 0;  // the row of `features` that belongs to the first token
  // If above 0, the tokens form a grid of this width, row by row, and have positions on three RoPE
  // axes.
  int64_t grid_width = 0;
  int64_t extra_layers = 0;       // the first layers after which further features are added
  bool is_bidirectional = false;  // whether the span's tokens all attend to each other
  ResultRef features = {};        // one tensor for the image: [tokens, 1 + extra_layers, hidden]
};

struct Prompt {
  int64_t row = 0;  // the prompt's row in the data file
  std::vector<TokenId> tokens;
  // In order of position. A span may lie after the prompt's tokens if every sample has it there.
  std::vector<ImageSpan> images = {};
};

enum class FinishReason { stop, length };

// The tokens of a sample that an agent got from one call of the model.
struct AgentCall {
  int64_t index = 0;  // among the calls of its episode
  Range tokens;
  float temperature = 1;
  double reward = 0;  // of this call alone, beside the episode's
};

// One completion of a prompt. Each vector is either empty or has an entry per token.
struct Sample {
  std::vector<TokenId> tokens;
  std::vector<bool> mask;                    // whether the token counts in the loss
  std::vector<float> log_probs;              // as the sampler computed them
  std::vector<int64_t> versions;             // the version of the weights that sampled the token
  std::vector<SamplingMask> sampling_masks;  // empty if every id could be sampled
  FinishReason finish = FinishReason::length;

  // The remaining fields are filled in after generation.
  std::optional<double> reward;  // a sample without a reward is left out of the baseline and loss
  std::vector<float> reference_log_probs;
  double reference_sum = 0;   // the sum of the reference log-probabilities, for pairwise losses
  std::vector<float> values;  // the critic's value of the state before each token
  std::vector<float> returns;
  std::vector<float> advantages;  // empty if every token has `advantage`
  double advantage = 0;           // the sample's advantage, or the mean of `advantages`
  // The policy's and the critic's outputs before the step's first update, as their trainers compute
  // them. They are filled in only on kernels that are not exact (batch-invariant), and only if they
  // are needed before training or after the weights have changed.
  std::vector<float> old_log_probs;
  std::vector<float> old_values;
  double weight = 1;  // a factor on the sample's loss, which leaves the denominator as it is
  // For a pair's SFT term, the mean length of the chosen answers that the term is averaged over.
  double mean_chosen_tokens = 1;
  bool is_left_out = false;  // another of the step's updates trains on the sample

  // These are set only for an agent's sequences. See schema/episode.h.
  std::vector<AgentCall> calls;    // in order of position, and together they are the loss mask
  bool continues_episode = false;  // it is of the same episode as the group's previous sample
  double episode_share = 1;        // its share of the episode's tokens in a loss mask

  // Whether that version of the weights sampled the first token.
  [[nodiscard]] bool was_sampled_by(int64_t version) const {
    return !versions.empty() && versions.front() == version;
  }
  // The log-probabilities under the weights that generated the sample. These are the trainer's if
  // it has computed them, and otherwise the sampler's.
  [[nodiscard]] const std::vector<float>& policy_log_probs() const {
    return old_log_probs.empty() ? log_probs : old_log_probs;
  }
  [[nodiscard]] double advantage_at(std::size_t index) const {
    return advantages.empty() ? advantage : advantages[index];
  }
};

// A prompt with its samples. In a preference pair, the chosen sample comes first.
struct Group {
  int64_t step = 0;
  int64_t index = 0;       // the group's index in its batch
  int64_t batch_size = 0;  // the batch's number of groups, which tells when a step is complete
  int64_t spare = 0;       // the number of groups at the batch's end that are not trained on
  Prompt prompt;
  std::vector<Sample> samples;
  double generate_seconds = 0;  // the time since the batch's previous group was completed
  // If set, a worker stores the group as it was generated, and other workers fetch the prompt and
  // the sampler's fields from there. The controller's copy of the group then has no
  // `sampling_masks`.
  ResultRef on_worker;
  // In distillation, one tensor with a row for each token of each sample in turn: the input of the
  // teacher's head that predicts the token.
  ResultRef teacher_states = {};

  [[nodiscard]] bool is_spare() const { return spare > 0 && index >= batch_size - spare; }
  // The stored results that a command on this group fetches.
  [[nodiscard]] std::vector<ResultRef> list_results() const {
    std::vector<ResultRef> results = {on_worker, teacher_states};
    for (const ImageSpan& span : prompt.images) results.push_back(span.features);
    return results;
  }
  [[nodiscard]] int64_t count_tokens() const {
    int64_t tokens = std::ssize(prompt.tokens);
    for (const Sample& sample : samples) tokens += std::ssize(sample.tokens);
    return tokens;
  }
};

// The groups of one step.
struct Batch {
  int64_t step = 0;
  std::vector<Group> groups;  // they have no samples yet if those are to be generated
  // If set, it gives the groups' images their features, and the batch's first consumer must call
  // it. The batch's source cannot, because a worker may be waiting for that thread to answer a
  // turn.
  std::function<void(std::vector<Group>&, const CancelCheck&)> encode_images = {};
};

// The tokens that a sample has generated since the environment's last reply, in multi-turn
// generation. The sample is paused until the next reply.
struct Turn {
  int64_t step = 0;
  int64_t row = 0;     // the prompt's row in the data file
  int64_t sample = 0;  // the sample's index in its group
  std::vector<TokenId> tokens;
};

// A model's output for each token of each sample of a group. It is 0 outside the loss mask.
using Scores = std::vector<std::vector<float>>;

using Metrics = std::map<std::string, double>;

// The groups and metrics of a finished step.
struct StepRecord {
  int64_t step = 0;
  std::vector<Group> groups;
  Metrics metrics;
};

// The names of the items on the dataflow graph's edges. `train_permit`, `sampled` and `weights` are
// credits, which carry no data.
namespace items {
inline constexpr const char* batch = "batch";
inline constexpr const char* group = "group";
inline constexpr const char* record = "record";
inline constexpr const char* turn = "turn";
inline constexpr const char* train_permit = "train permit";  // one more batch may be trained on
inline constexpr const char* sampled = "sampled";            // a batch has been sampled
inline constexpr const char* weights = "weights";            // one more batch may be sampled
}  // namespace items

}  // namespace rollmesh::schema
