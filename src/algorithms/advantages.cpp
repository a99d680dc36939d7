#include "algorithms/advantages.h"

#include <algorithm>
#include <numeric>

namespace rollmesh::algorithms {
namespace {

// Equal values need a test of their own: their mean can round to a different number, which would
// give them advantages that are not exactly 0.
bool are_equal(const std::vector<double>& values) {
  return std::ranges::adjacent_find(values, std::not_equal_to{}) == values.end();
}

struct MeanAndStd {
  double mean;
  double deviation;  // the sample standard deviation, with n - 1 in the denominator
};

// `values` must have at least two elements.
MeanAndStd mean_and_std(const std::vector<double>& values) {
  const auto count = static_cast<double>(values.size());
  const double mean = std::accumulate(values.begin(), values.end(), 0.0) / count;
  double norm = 0;
  for (const double value : values) norm = std::hypot(norm, value - mean);
  return {mean, norm / std::sqrt(count - 1)};
}

// Returns the sample's reward minus DAPO's overlong penalty. `config.overlong` is the range of
// completion lengths over which the penalty rises linearly from 0 to its full value.
double final_reward(const AdvantageConfig& config, const schema::Sample& sample) {
  const auto [first, size] = config.overlong;
  const int64_t excess = std::clamp<int64_t>(std::ssize(sample.tokens) - first, 0, size);
  const double fraction = excess > 0 ? static_cast<double>(excess) / static_cast<double>(size) : 0;
  return std::clamp(sample.reward.value_or(0), config.min_reward, config.max_reward) -
         (config.overlong_penalty * fraction);
}

// Returns one token's KL penalty, as a negative reward.
double kl_reward(const AdvantageConfig& config, const schema::Sample& sample, std::size_t index) {
  if (config.kl == 0 || !sample.mask[index]) return 0;
  return -config.kl * estimate_kl(config.kl_estimator, sample.policy_log_probs()[index],
                                  sample.reference_log_probs[index])
                          .value;
}

// Returns the sample's reward with all its penalties.
double total_reward(const AdvantageConfig& config, const schema::Sample& sample) {
  double reward = final_reward(config, sample);
  for (std::size_t index = 0; index < sample.mask.size(); ++index)
    reward += kl_reward(config, sample, index);
  return reward;
}

void assign_group_relative(const AdvantageConfig& config,
                           const std::vector<schema::Sample*>& samples) {
  std::vector<double> rewards;
  for (const schema::Sample* sample : samples) rewards.push_back(total_reward(config, *sample));
  if (are_equal(rewards)) return;
  const auto [mean, deviation] = mean_and_std(rewards);
  const auto count = static_cast<double>(rewards.size());
  // A reward minus the mean of the other n - 1 rewards equals n / (n - 1) * (reward - mean).
  const double factor = config.baseline == Baseline::leave_one_out ? count / (count - 1) : 1;
  const double divisor = config.scale == AdvantageScale::group ? deviation + config.epsilon : 1;
  for (std::size_t index = 0; index < samples.size(); ++index) {
    samples[index]->advantage = factor * (rewards[index] - mean) / divisor;
  }
}

// Sets `sample.advantage` to the mean of the advantages of the tokens in the loss mask.
void average_advantages(schema::Sample& sample) {
  const auto count = static_cast<double>(std::ranges::count(sample.mask, true));
  sample.advantage = std::accumulate(sample.advantages.begin(), sample.advantages.end(), 0.0) /
                     std::max(count, 1.0);
}

// Generalised advantage estimation (GAE). Without a critic, every value counts as 0. Tokens outside
// the loss mask are skipped, and do not count as time steps. The last token is terminal, with no
// bootstrapped value, even in a truncated sample.
void assign_gae(const AdvantageConfig& config, schema::Sample& sample) {
  const std::size_t size = sample.mask.size();
  sample.advantages.assign(size, 0);
  sample.returns.assign(size, 0);
  // The next token's discounted value. For the last token, it is the sample's reward.
  double next_value = final_reward(config, sample);
  double next_advantage = 0;  // the next token's advantage, times gamma and lambda
  for (std::size_t index = size; index-- > 0;) {
    if (!sample.mask[index]) continue;
    const double value = sample.values.empty() ? 0 : sample.values[index];
    const double advantage = kl_reward(config, sample, index) + next_value - value + next_advantage;
    sample.advantages[index] = static_cast<float>(advantage);
    sample.returns[index] = static_cast<float>(advantage + value);
    next_value = config.gamma * value;
    next_advantage = config.gamma * config.lambda * advantage;
  }
  average_advantages(sample);
}

void append_trained_samples(schema::Group& group, std::vector<schema::Sample*>& samples) {
  for (schema::Sample& sample : group.samples) {
    if (sample.reward && !group.is_spare()) samples.push_back(&sample);
  }
}

// Normalises the advantages of the samples' tokens to a mean of 0 and a variance of 1.
void whiten(const std::vector<schema::Sample*>& samples) {
  constexpr double epsilon = 1e-8;  // added to the variance
  std::vector<double> all;
  for (const schema::Sample* sample : samples) {
    for (std::size_t index = 0; index < sample->mask.size(); ++index) {
      if (sample->mask[index]) all.push_back(sample->advantage_at(index));
    }
  }
  const bool are_all_equal = are_equal(all);
  const auto [mean, deviation] = are_all_equal ? MeanAndStd{} : mean_and_std(all);
  const double divisor = std::sqrt((deviation * deviation) + epsilon);
  for (schema::Sample* sample : samples) {
    std::vector<float> whitened(sample->mask.size());
    for (std::size_t index = 0; index < whitened.size() && !are_all_equal; ++index) {
      if (sample->mask[index])
        whitened[index] = static_cast<float>((sample->advantage_at(index) - mean) / divisor);
    }
    sample->advantages = std::move(whitened);
    average_advantages(*sample);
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

void assign_advantages(const AdvantageConfig& config, schema::Group& group) {
  std::vector<schema::Sample*> samples;
  append_trained_samples(group, samples);
  if (config.compares_samples()) {
    assign_group_relative(config, samples);
  } else {
    for (schema::Sample* sample : samples) assign_gae(config, *sample);
  }
}

void scale_over_batch(const AdvantageConfig& config, std::deque<schema::Group>& batch) {
  std::vector<schema::Sample*> samples;
  for (schema::Group& group : batch) append_trained_samples(group, samples);
  if (config.scale == AdvantageScale::batch) {
    whiten(samples);
    return;
  }
  const bool of_rewards = config.scale == AdvantageScale::batch_rewards;
  std::vector<double> values;
  for (const schema::Sample* sample : samples)
    values.push_back(of_rewards ? total_reward(config, *sample) : sample->advantage);
  if (are_equal(values)) return;
  // Advantages under a group baseline have a mean of 0 already.
  const double divisor = mean_and_std(values).deviation + config.epsilon;
  for (schema::Sample* sample : samples) sample->advantage /= divisor;
}

}  // namespace rollmesh::algorithms
