#pragma once

#include <optional>
#include <span>

#include "schema/rollout.h"

namespace rollmesh::train {

// What a sample is to an update.
enum class Participation {
  none,     // left out, of the denominator too
  counted,  // its loss and gradient are exactly 0, so it is not computed
  trained,
};

// How an update's token losses become one number.
enum class Aggregation { token_mean, seq_mean_token_mean, seq_mean_token_sum, sum };

// Whose outputs a token's loss depends on. Beyond the token, the head runs once more, and a group
// that is reached as a whole is never cut.
enum class LossScope { token, sample, group };

// A sample's sums under its mask.
struct SampleSums {
  double tokens = 0;
  int64_t last = 0;   // the index of the last of them
  double output = 0;  // only within the loss's reach
  double old = 0;
  double reference = 0;
};

// A token under the mask, and what the model now says of it.
struct LossInput {
  const schema::Sample& sample;
  int64_t index;
  double output;  // its log-probability, or a scalar head's number
  double entropy = 0;
  std::span<const SampleSums> group = {};
  std::size_t position = 0;  // of its sample in that
  double old = 0;            // its output under the weights that drew or valued the sample
  double reference = 0;      // its log-probability under the starting model, if that is known

  [[nodiscard]] const SampleSums& sums() const { return group[position]; }
};

struct TokenLoss {
  double value = 0;
  // The derivatives, by this token's output and entropy, of the sum of all values within reach.
  double grad = 0;
  double entropy_grad = 0;
  std::optional<bool> flag;  // an update reports the share of these that are true
};

// What an algorithm minimises.
class Loss {
 public:
  virtual ~Loss() = default;

  [[nodiscard]] virtual Aggregation aggregation() const = 0;
  [[nodiscard]] virtual LossScope scope() const { return LossScope::token; }
  [[nodiscard]] virtual bool reads_entropy() const { return false; }
  // That of the metric which is made of the marks, or null if it sets none.
  [[nodiscard]] virtual const char* flag_metric() const { return nullptr; }
  [[nodiscard]] virtual Participation participation(const schema::Sample& /*sample*/) const {
    return Participation::trained;
  }
  [[nodiscard]] virtual TokenLoss evaluate(const LossInput& token) const = 0;
};

// All but `output` and `old`.
SampleSums sum_sample(const schema::Sample& sample);

// What a sample adds to its update's denominator, and the factor of each of its tokens' losses.
double sample_denominator(Aggregation aggregation, const SampleSums& totals);
double token_weight(Aggregation aggregation, const SampleSums& totals);

// A worker's part of the sums for an update, or all of theirs. Its loss is `loss / denominator`,
// and its gradient is divided likewise.
struct LossStats {
  double loss = 0;
  double denominator = 0;
  double log_prob_gap = 0;  // the largest difference from a sampler that had the same weights
  int64_t fed_tokens = 0;
  int64_t reused_tokens = 0;  // of those, from the sampler's forward pass
  int64_t flags = 0;
  int64_t true_flags = 0;

  void add(const LossStats& more);
  void add(const TokenLoss& token, double weight);
};

// Of a group whose outputs are known. Every sample is trained on.
LossStats measure_loss(const Loss& loss, const schema::Group& group, const schema::Scores& outputs);

}  // namespace rollmesh::train
