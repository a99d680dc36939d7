#include "algorithms/metrics.h"

#include <algorithm>

namespace rollmesh::algorithms {
namespace {

struct Mean {
  double sum = 0;
  double count = 0;

  void add(double value) {
    sum += value;
    ++count;
  }
  [[nodiscard]] double value() const { return sum / count; }
};

}  // namespace

void measure_samples(spec::Record& record) {
  Mean reward;
  Mean length;
  Mean cut_off;
  std::optional<double> divergence;
  Mean surprise;
  Mean flat;
  for (const spec::Group& group : record.groups) {
    record.metrics["generate_seconds"] += group.generate_seconds;
    if (group.divergence) divergence = divergence.value_or(0) + *group.divergence;
    const auto has_advantage = [](const spec::Sample& sample) { return sample.advantage != 0; };
    flat.add(std::ranges::any_of(group.samples, has_advantage) ? 0 : 1);
    for (const spec::Sample& sample : group.samples) {
      if (sample.reward) reward.add(*sample.reward);
      length.add(static_cast<double>(sample.tokens.size()));
      cut_off.add(sample.finish == spec::Finish::length ? 1 : 0);
      for (const float log_prob : sample.log_probs) surprise.add(-log_prob);
    }
  }
  record.metrics["reward"] = reward.value();
  record.metrics["unscored_samples"] = length.count - reward.count;
  record.metrics["completion_tokens"] = length.value();
  record.metrics["cut_off"] = cut_off.value();
  record.metrics["entropy"] = surprise.value();
  record.metrics["flat_groups"] = flat.value();
  if (divergence) record.metrics["kl"] = *divergence / length.sum;
}

}  // namespace rollmesh::algorithms
