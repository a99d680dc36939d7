#include "algorithms/metrics.h"

#include <algorithm>

#include "algorithms/grpo_loss.h"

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
  Mean divergence;
  Mean surprise;
  Mean flat;
  for (const spec::Group& group : record.groups) {
    record.metrics["generate_seconds"] += group.generate_seconds;
    const auto has_advantage = [](const spec::Sample& sample) { return sample.advantage != 0; };
    flat.add(std::ranges::any_of(group.samples, has_advantage) ? 0 : 1);
    for (const spec::Sample& sample : group.samples) {
      if (sample.reward) reward.add(*sample.reward);
      length.add(static_cast<double>(sample.tokens.size()));
      cut_off.add(sample.finish == spec::Finish::length ? 1 : 0);
      for (const float log_prob : sample.log_probs) surprise.add(-log_prob);
      for (std::size_t index = 0; index < sample.reference_log_probs.size(); ++index) {
        if (sample.mask[index])
          divergence.add(k3(sample.log_probs[index], sample.reference_log_probs[index]).value);
      }
    }
  }
  record.metrics["reward"] = reward.value();
  record.metrics["unscored_samples"] = length.count - reward.count;
  record.metrics["completion_tokens"] = length.value();
  record.metrics["cut_off"] = cut_off.value();
  record.metrics["entropy"] = surprise.value();
  record.metrics["flat_groups"] = flat.value();
  if (divergence.count > 0) record.metrics["kl"] = divergence.value();
}

}  // namespace rollmesh::algorithms
