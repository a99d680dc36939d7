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

struct Tally {
  Mean reward;
  Mean length;
  Mean truncated;
  Mean surprise;
  Mean divergence;
  Mean version;

  void add(const schema::Sample& sample) {
    if (sample.reward) reward.add(*sample.reward);
    length.add(static_cast<double>(sample.tokens.size()));
    truncated.add(sample.finish == schema::FinishReason::length ? 1 : 0);
    for (std::size_t index = 0; index < sample.mask.size(); ++index) {
      if (!sample.mask[index]) continue;
      surprise.add(-sample.log_probs[index]);
      version.add(static_cast<double>(sample.versions[index]));
      if (sample.reference_log_probs.empty()) continue;
      divergence.add(estimate_kl(KlEstimator::k3, sample.policy_log_probs()[index],
                                 sample.reference_log_probs[index])
                         .value);
    }
  }
};

}  // namespace

void measure_samples(const OnlineConfig& settings, int64_t version, schema::StepRecord& record) {
  schema::Metrics& metrics = record.metrics;
  Tally tally;
  Mean flat;
  for (const schema::Group& group : record.groups) {
    metrics["generate_seconds"] += group.generate_seconds;
    flat.add(has_equal_rewards(group) ? 1 : 0);
    for (const schema::Sample& sample : group.samples) tally.add(sample);
  }
  metrics["reward"] = tally.reward.value();
  metrics["unscored_samples"] = tally.length.count - tally.reward.count;
  metrics["completion_tokens"] = tally.length.value();
  metrics["cut_off"] = tally.truncated.value();
  metrics["entropy"] = tally.surprise.value();
  if (settings.estimator.compares_samples()) metrics["flat_groups"] = flat.value();
  if (settings.objective.kl > 0 || settings.estimator.kl > 0)
    metrics["kl"] = tally.divergence.value();
  if (settings.resample > 0)
    metrics["spare_groups"] = static_cast<double>(record.groups.front().spare);
  if (settings.max_staleness > 0)
    metrics["staleness"] = static_cast<double>(version) - tally.version.value();
}

}  // namespace rollmesh::algorithms
