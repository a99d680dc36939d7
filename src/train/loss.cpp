#include "train/loss.h"

#include <cmath>

namespace rollmesh::train {

SampleSums sum_sample(const schema::Sample& sample) {
  SampleSums totals = {.reference = sample.reference_sum};
  for (int64_t index = 0; index < std::ssize(sample.mask); ++index) {
    if (!sample.mask[index]) continue;
    ++totals.tokens;
    totals.last = index;
  }
  return totals;
}

double sample_denominator(Aggregation aggregation, const SampleSums& totals) {
  if (totals.tokens == 0) return 0;
  return aggregation == Aggregation::token_mean ? totals.tokens : 1;
}

double token_weight(Aggregation aggregation, const SampleSums& totals) {
  return aggregation == Aggregation::seq_mean_token_mean ? 1 / totals.tokens : 1;
}

void LossStats::add(const LossStats& more) {
  loss += more.loss;
  denominator += more.denominator;
  if (more.log_prob_gap > log_prob_gap || std::isnan(more.log_prob_gap)) {
    log_prob_gap = more.log_prob_gap;
  }
  fed_tokens += more.fed_tokens;
  reused_tokens += more.reused_tokens;
  flags += more.flags;
  true_flags += more.true_flags;
}

void LossStats::add(const TokenLoss& token, double weight) {
  loss += weight * token.value;
  flags += token.flag ? 1 : 0;
  true_flags += token.flag.value_or(false) ? 1 : 0;
}

LossStats measure_loss(const Loss& loss, const schema::Group& group,
                       const schema::Scores& outputs) {
  std::vector<SampleSums> totals;
  for (std::size_t position = 0; position < outputs.size(); ++position) {
    totals.push_back(sum_sample(group.samples[position]));
    for (const float output : outputs[position]) totals.back().output += output;
  }
  LossStats sums;
  for (std::size_t position = 0; position < outputs.size(); ++position) {
    const schema::Sample& sample = group.samples[position];
    sums.denominator += sample_denominator(loss.aggregation(), totals[position]);
    for (int64_t index = 0; index < std::ssize(sample.mask); ++index) {
      if (!sample.mask[index]) continue;
      sums.add(loss.evaluate({sample, index, outputs[position][index], 0, totals, position}),
               token_weight(loss.aggregation(), totals[position]));
    }
  }
  return sums;
}

}  // namespace rollmesh::train
