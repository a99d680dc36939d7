#include "algorithms/advantages.h"

#include <algorithm>
#include <numeric>

namespace rollmesh::algorithms {
namespace {

// The mean of equal numbers can round to another number, so they are looked for.
bool are_equal(const std::vector<double>& values) {
  return std::ranges::adjacent_find(values, std::not_equal_to{}) == values.end();
}

struct Spread {
  double mean;
  double deviation;  // of a sample, not of a population
};

// Of two or more.
Spread measure_spread(const std::vector<double>& values) {
  const auto count = static_cast<double>(values.size());
  const double mean = std::accumulate(values.begin(), values.end(), 0.0) / count;
  double norm = 0;
  for (const double value : values) norm = std::hypot(norm, value - mean);
  return {mean, norm / std::sqrt(count - 1)};
}

double final_reward(const AdvantageConfig& estimator, const schema::Sample& sample) {
  const auto [first, size] = estimator.overlong;
  const int64_t excess = std::clamp<int64_t>(std::ssize(sample.tokens) - first, 0, size);
  const double share = excess > 0 ? static_cast<double>(excess) / static_cast<double>(size) : 0;
  return sample.reward.value_or(0) - (estimator.overlong_penalty * share);
}

double token_reward(const AdvantageConfig& estimator, const schema::Sample& sample,
                    std::size_t index) {
  if (estimator.kl == 0 || !sample.mask[index]) return 0;
  return -estimator.kl * estimate_kl(estimator.divergence, sample.policy_log_probs()[index],
                                     sample.reference_log_probs[index])
                             .value;
}

void compare(const AdvantageConfig& estimator, const std::vector<schema::Sample*>& samples) {
  std::vector<double> rewards;
  for (const schema::Sample* sample : samples) {
    double& reward = rewards.emplace_back(final_reward(estimator, *sample));
    for (std::size_t index = 0; index < sample->mask.size(); ++index)
      reward += token_reward(estimator, *sample, index);
  }
  if (are_equal(rewards)) return;
  const auto [mean, deviation] = measure_spread(rewards);
  const auto count = static_cast<double>(rewards.size());
  const double factor = estimator.baseline == Baseline::leave_one_out ? count / (count - 1) : 1;
  const double divisor =
      estimator.scale == AdvantageScale::group ? deviation + estimator.epsilon : 1;
  for (std::size_t index = 0; index < samples.size(); ++index) {
    samples[index]->advantage = factor * (rewards[index] - mean) / divisor;
  }
}

void average_advantages(schema::Sample& sample) {
  const auto count = static_cast<double>(std::ranges::count(sample.mask, true));
  sample.advantage = std::accumulate(sample.advantages.begin(), sample.advantages.end(), 0.0) /
                     std::max(count, 1.0);
}

// Generalised advantage estimation. Tokens outside the mask are no steps, and nothing follows the
// last one, even if it was cut off.
void discount(const AdvantageConfig& estimator, schema::Sample& sample) {
  const std::size_t size = sample.mask.size();
  sample.advantages.assign(size, 0);
  sample.returns.assign(size, 0);
  double ahead = final_reward(estimator, sample);  // all that follows a token but its own reward
  double carried = 0;
  for (std::size_t index = size; index-- > 0;) {
    if (!sample.mask[index]) continue;
    const double value = sample.values.empty() ? 0 : sample.values[index];
    const double advantage = token_reward(estimator, sample, index) + ahead - value + carried;
    sample.advantages[index] = static_cast<float>(advantage);
    sample.returns[index] = static_cast<float>(advantage + value);
    ahead = estimator.gamma * value;
    carried = estimator.gamma * estimator.lambda * advantage;
  }
  average_advantages(sample);
}

void add_trained(schema::Group& group, std::vector<schema::Sample*>& samples) {
  for (schema::Sample& sample : group.samples) {
    if (sample.reward && !group.is_spare()) samples.push_back(&sample);
  }
}

}  // namespace

bool has_equal_rewards(const schema::Group& group) {
  std::vector<double> rewards;
  for (const schema::Sample& sample : group.samples) {
    if (sample.reward) rewards.push_back(*sample.reward);
  }
  return are_equal(rewards);
}

void assign_advantages(const AdvantageConfig& estimator, schema::Group& group) {
  std::vector<schema::Sample*> samples;
  add_trained(group, samples);
  if (estimator.compares_samples()) {
    compare(estimator, samples);
  } else {
    for (schema::Sample* sample : samples) discount(estimator, *sample);
  }
}

void whiten(std::deque<schema::Group>& batch) {
  constexpr double epsilon = 1e-8;  // of the variance
  std::vector<schema::Sample*> samples;
  for (schema::Group& group : batch) add_trained(group, samples);
  std::vector<double> all;
  for (const schema::Sample* sample : samples) {
    for (std::size_t index = 0; index < sample->mask.size(); ++index) {
      if (sample->mask[index]) all.push_back(sample->advantage_at(index));
    }
  }
  const bool is_even = are_equal(all);
  const auto [mean, deviation] = is_even ? Spread{} : measure_spread(all);
  const double divisor = std::sqrt((deviation * deviation) + epsilon);
  for (schema::Sample* sample : samples) {
    std::vector<float> white(sample->mask.size());
    for (std::size_t index = 0; index < white.size() && !is_even; ++index) {
      if (sample->mask[index])
        white[index] = static_cast<float>((sample->advantage_at(index) - mean) / divisor);
    }
    sample->advantages = std::move(white);
    average_advantages(*sample);
  }
}

}  // namespace rollmesh::algorithms
