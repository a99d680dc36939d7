#include "train/loss.h"

#include <cmath>

namespace rollmesh::train {

Totals add_up(const spec::Sample& sample) {
  Totals totals = {.reference = sample.reference_sum};
  for (int64_t index = 0; index < std::ssize(sample.mask); ++index) {
    if (!sample.mask[index]) continue;
    ++totals.tokens;
    totals.last = index;
  }
  return totals;
}

double count_in(Aggregation aggregation, const Totals& totals) {
  if (totals.tokens == 0) return 0;
  return aggregation == Aggregation::token_mean ? totals.tokens : 1;
}

double weight_in(Aggregation aggregation, const Totals& totals) {
  return aggregation == Aggregation::seq_mean_token_mean ? 1 / totals.tokens : 1;
}

void Sums::add(const Sums& more) {
  loss += more.loss;
  denominator += more.denominator;
  if (more.log_prob_gap > log_prob_gap || std::isnan(more.log_prob_gap)) {
    log_prob_gap = more.log_prob_gap;
  }
  fed_tokens += more.fed_tokens;
  reused_tokens += more.reused_tokens;
  marks += more.marks;
  true_marks += more.true_marks;
}

void Sums::add(const TokenLoss& token, double weight) {
  loss += weight * token.value;
  marks += token.mark ? 1 : 0;
  true_marks += token.mark.value_or(false) ? 1 : 0;
}

Sums measure(const Loss& loss, const spec::Group& group, const spec::Scores& outputs) {
  std::vector<Totals> totals;
  for (std::size_t position = 0; position < outputs.size(); ++position) {
    totals.push_back(add_up(group.samples[position]));
    for (const float output : outputs[position]) totals.back().output += output;
  }
  Sums sums;
  for (std::size_t position = 0; position < outputs.size(); ++position) {
    const spec::Sample& sample = group.samples[position];
    sums.denominator += count_in(loss.aggregation(), totals[position]);
    for (int64_t index = 0; index < std::ssize(sample.mask); ++index) {
      if (!sample.mask[index]) continue;
      sums.add(loss.at({sample, index, outputs[position][index], 0, totals, position}),
               weight_in(loss.aggregation(), totals[position]));
    }
  }
  return sums;
}

}  // namespace rollmesh::train
