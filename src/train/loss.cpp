#include "train/loss.h"

#include <cmath>

namespace rollmesh::train {

SampleSums sum_sample(const schema::Sample& sample) {
  SampleSums sums = {.reference = sample.reference_sum};
  for (int64_t index = 0; index < std::ssize(sample.mask); ++index) {
    if (!sample.mask[index]) continue;
    ++sums.tokens;
    sums.last = index;
  }
  return sums;
}

double sample_denominator(Aggregation aggregation, const SampleSums& sums) {
  if (sums.tokens == 0) return 0;
  return aggregation == Aggregation::token_mean ? sums.tokens : 1;
}

double token_weight(Aggregation aggregation, const SampleSums& sums) {
  return aggregation == Aggregation::seq_mean_token_mean ? 1 / sums.tokens : 1;
}

void LossStats::add(const LossStats& other) {
  loss += other.loss;
  denominator += other.denominator;
  if (other.log_prob_gap > log_prob_gap || std::isnan(other.log_prob_gap)) {
    log_prob_gap = other.log_prob_gap;
  }
  fed_tokens += other.fed_tokens;
  reused_tokens += other.reused_tokens;
  flags += other.flags;
  true_flags += other.true_flags;
  balancing_loss += other.balancing_loss;
}

void LossStats::add(const TokenLoss& token, double weight) {
  loss += weight * token.value;
  flags += token.flag ? 1 : 0;
  true_flags += token.flag.value_or(false) ? 1 : 0;
}

LossStats measure_loss(const Loss& loss, const schema::Group& group,
                       const schema::Scores& outputs) {
  std::vector<SampleSums> sums;
  for (std::size_t position = 0; position < outputs.size(); ++position) {
    sums.push_back(sum_sample(group.samples[position]));
    for (const float output : outputs[position]) sums.back().output += output;
  }
  LossStats stats;
  for (std::size_t position = 0; position < outputs.size(); ++position) {
    const schema::Sample& sample = group.samples[position];
    stats.denominator += sample_denominator(loss.aggregation(), sums[position]);
    for (int64_t index = 0; index < std::ssize(sample.mask); ++index) {
      if (!sample.mask[index]) continue;
      stats.add(
          loss.evaluate({sample, index, outputs[position][index], /*entropy=*/0, sums, position}),
          token_weight(loss.aggregation(), sums[position]));
    }
  }
  return stats;
}

}  // namespace rollmesh::train
