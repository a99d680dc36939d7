#include "algorithms/metrics.h"

#include <algorithm>

#include "schema/episode.h"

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

struct SampleMeans {
  Mean reward;
  Mean length;
  Mean truncated;
  Mean negative_log_prob;
  Mean kl;
  Mean version;
  double unscored = 0;

  void add(std::span<const schema::Sample> episode) {
    if (const std::optional<double>& score = episode.front().reward) {
      reward.add(*score);
    } else {
      ++unscored;
    }
    if (episode.front().tokens.empty()) return;
    int64_t tokens = 0;
    for (const schema::Sample& sample : episode) {
      // The rest of an agent's sequence is context, which its other sequences may repeat.
      tokens +=
          sample.calls.empty() ? std::ssize(sample.tokens) : std::ranges::count(sample.mask, true);
      add_tokens(sample);
    }
    length.add(real(tokens));
    truncated.add(
        std::ranges::count(episode, schema::FinishReason::length, &schema::Sample::finish) > 0 ? 1
                                                                                               : 0);
  }

  void add_tokens(const schema::Sample& sample) {
    for (std::size_t index = 0; index < sample.mask.size(); ++index) {
      if (!sample.mask[index]) continue;
      negative_log_prob.add(-sample.log_probs[index]);
      version.add(static_cast<double>(sample.versions[index]));
      if (sample.reference_log_probs.empty()) continue;
      kl.add(estimate_kl(KlEstimator::k3, sample.policy_log_probs()[index],
                         sample.reference_log_probs[index])
                 .value);
    }
  }
};

}  // namespace

void add_sample_metrics(const OnlineConfig& config, int64_t version, schema::StepRecord& record) {
  schema::Metrics& metrics = record.metrics;
  SampleMeans means;
  Mean equal_rewards;
  for (const schema::Group& group : record.groups) {
    metrics["generate_seconds"] += group.generate_seconds;
    equal_rewards.add(has_equal_rewards(group) ? 1 : 0);
    for (const auto episode : schema::list_episodes(group.samples)) means.add(episode);
  }
  metrics["reward"] = means.reward.value();
  metrics["unscored_samples"] = means.unscored;
  metrics["completion_tokens"] = means.length.value();
  metrics["cut_off"] = means.truncated.value();
  // The sampled tokens' mean negative log-probability is a Monte Carlo estimate of the entropy.
  metrics["entropy"] = means.negative_log_prob.value();
  if (config.advantage.compares_samples()) metrics["flat_groups"] = equal_rewards.value();
  if (config.loss.kl > 0 || config.advantage.kl > 0) metrics["kl"] = means.kl.value();
  if (config.resample > 0)
    metrics["spare_groups"] = static_cast<double>(record.groups.front().spare);
  if (config.max_staleness > 0)
    metrics["staleness"] = static_cast<double>(version) - means.version.value();
}

}  // namespace rollmesh::algorithms
