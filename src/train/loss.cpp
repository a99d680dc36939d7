#include "train/loss.h"

#include <cmath>

namespace rollmesh::train {
namespace {

void add_to(std::vector<double>& sums, const std::vector<double>& terms) {
  sums.resize(std::max(sums.size(), terms.size()));
  for (std::size_t index = 0; index < terms.size(); ++index) sums[index] += terms[index];
}

}  // namespace

SampleSums sum_sample(const schema::Sample& sample) {
  SampleSums sums = {.reference = sample.reference_sum,
                     .weight = sample.weight,
                     .episode_share = sample.episode_share};
  for (int64_t index = 0; index < std::ssize(sample.mask); ++index) {
    if (!sample.mask[index]) continue;
    ++sums.tokens;
    sums.last = index;
  }
  return sums;
}

double sample_denominator(Aggregation aggregation, const SampleSums& sums) {
  if (sums.tokens == 0) return 0;
  return aggregation == Aggregation::token_mean ? sums.tokens : sums.episode_share;
}

double token_weight(Aggregation aggregation, const SampleSums& sums) {
  return aggregation == Aggregation::seq_mean_token_mean
             ? sums.weight * sums.episode_share / sums.tokens
             : sums.weight;
}

void LossStats::add(const LossStats& other) {
  loss += other.loss;
  denominator += other.denominator;
  if (other.log_prob_gap > log_prob_gap || std::isnan(other.log_prob_gap)) {
    log_prob_gap = other.log_prob_gap;
  }
  fed_tokens += other.fed_tokens;
  reused_tokens += other.reused_tokens;
  add_to(metric_sums, other.metric_sums);
  metric_count += other.metric_count;
  balancing_loss += other.balancing_loss;
}

void LossStats::add(const TokenLoss& token, double weight) {
  loss += weight * token.value;
  add_to(metric_sums, token.metrics);
  metric_count += token.metrics.empty() ? 0 : 1;
}

schema::Metrics LossStats::mean_metrics(const Loss& source) const {
  schema::Metrics means;
  for (const std::string& name : source.metric_names()) {
    const double mean = metric_count > 0 ? metric_sums.at(means.size()) / real(metric_count) : 0;
    means[name] = mean;
  }
  return means;
}

LossStats measure_loss(const Loss& loss, const schema::Group& group,
                       const std::vector<std::vector<model::HeadOutput>>& outputs) {
  std::vector<SampleSums> sums;
  for (std::size_t position = 0; position < outputs.size(); ++position) {
    sums.push_back(sum_sample(group.samples[position]));
    for (const model::HeadOutput& each : outputs[position]) sums.back().output += each.output;
  }
  LossStats stats;
  for (std::size_t position = 0; position < outputs.size(); ++position) {
    const schema::Sample& sample = group.samples[position];
    stats.denominator += sample_denominator(loss.aggregation(), sums[position]);
    for (int64_t index = 0; index < std::ssize(sample.mask); ++index) {
      if (!sample.mask[index]) continue;
      stats.add(loss.evaluate({sample, index, outputs[position][index], sums, position}),
                token_weight(loss.aggregation(), sums[position]));
    }
  }
  return stats;
}

}  // namespace rollmesh::train
