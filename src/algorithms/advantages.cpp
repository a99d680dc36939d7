#include "algorithms/advantages.h"

#include <algorithm>
#include <numeric>
#include <ranges>

#include "schema/episode.h"

namespace rollmesh::algorithms {
namespace {

using Episode = std::span<schema::Sample>;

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

// Returns the length that `max_new_tokens` limits: a sample's, or that of an agent's longest
// answer.
int64_t find_limited_length(Episode episode) {
  int64_t longest = 0;
  for (const schema::Sample& sample : episode) {
    if (sample.calls.empty()) return std::ssize(sample.tokens);
    for (const schema::AgentCall& call : sample.calls)
      longest = std::max(longest, call.tokens.size);
  }
  return longest;
}

// Returns the episode's reward minus DAPO's overlong penalty. `config.overlong` is the range of
// completion lengths over which the penalty rises linearly from 0 to its full value.
double final_reward(const AdvantageConfig& config, Episode episode) {
  const auto [first, size] = config.overlong;
  const int64_t excess = std::clamp<int64_t>(find_limited_length(episode) - first, 0, size);
  const double fraction = excess > 0 ? static_cast<double>(excess) / static_cast<double>(size) : 0;
  return std::clamp(episode.front().reward.value_or(0), config.min_reward, config.max_reward) -
         (config.overlong_penalty * fraction);
}

// Returns one token's KL penalty, as a negative reward.
double kl_reward(const AdvantageConfig& config, const schema::Sample& sample, std::size_t index) {
  if (config.kl == 0 || !sample.mask[index]) return 0;
  return -config.kl * estimate_kl(config.kl_estimator, sample.policy_log_probs()[index],
                                  sample.reference_log_probs[index])
                          .value;
}

// Returns the episode's reward with all its penalties.
double total_reward(const AdvantageConfig& config, Episode episode) {
  double reward = final_reward(config, episode);
  for (const schema::Sample& sample : episode) {
    for (std::size_t index = 0; index < sample.mask.size(); ++index)
      reward += kl_reward(config, sample, index);
  }
  return reward;
}

// Returns the advantage of each reward over the others, or nothing if all are equal.
std::vector<double> compare_rewards(const AdvantageConfig& config, std::vector<double> rewards) {
  if (are_equal(rewards)) return {};
  const auto [mean, deviation] = mean_and_std(rewards);
  const auto count = static_cast<double>(rewards.size());
  // A reward minus the mean of the other n - 1 rewards equals n / (n - 1) * (reward - mean).
  const double factor = config.baseline == Baseline::leave_one_out ? count / (count - 1) : 1;
  const double divisor = config.scale == AdvantageScale::group ? deviation + config.epsilon : 1;
  for (double& reward : rewards) reward = factor * (reward - mean) / divisor;
  return rewards;
}

// Sets `sample.advantage` to the mean of the advantages of the tokens in the loss mask.
void average_advantages(schema::Sample& sample) {
  const auto count = static_cast<double>(std::ranges::count(sample.mask, true));
  sample.advantage = std::accumulate(sample.advantages.begin(), sample.advantages.end(), 0.0) /
                     std::max(count, 1.0);
}

// Compares the episodes' rewards with each other, and likewise those of all their calls. A token's
// advantage is the sum of its episode's and its call's.
void assign_group_relative(const AdvantageConfig& config, const std::vector<Episode>& episodes) {
  std::vector<double> rewards;
  for (const Episode episode : episodes) rewards.push_back(total_reward(config, episode));
  const std::vector<double> of_episodes = compare_rewards(config, rewards);
  for (std::size_t index = 0; index < of_episodes.size(); ++index) {
    for (schema::Sample& sample : episodes[index]) sample.advantage = of_episodes[index];
  }

  rewards.clear();
  for (const schema::Sample& sample : episodes | std::views::join) {
    for (const schema::AgentCall& call : sample.calls) rewards.push_back(call.reward);
  }
  const std::vector<double> of_calls = compare_rewards(config, rewards);
  if (of_calls.empty()) return;
  auto next = of_calls.begin();
  for (schema::Sample& sample : episodes | std::views::join) {
    sample.advantages.assign(sample.tokens.size(), 0);
    for (const schema::AgentCall& call : sample.calls) {
      std::fill_n(sample.advantages.begin() + call.tokens.first, call.tokens.size,
                  static_cast<float>(sample.advantage + *next++));
    }
    average_advantages(sample);
  }
}

// Generalised advantage estimation (GAE). Without a critic, every value counts as 0. Tokens outside
// the loss mask are skipped, and do not count as time steps. The last token is terminal, with no
// bootstrapped value, even in a truncated sample. A call's reward comes at the call's last token.
void assign_gae(const AdvantageConfig& config, schema::Sample& sample, double reward) {
  const std::size_t size = sample.mask.size();
  std::vector<double> call_rewards(size);
  for (const schema::AgentCall& call : sample.calls)
    call_rewards[call.tokens.end() - 1] = call.reward;
  sample.advantages.assign(size, 0);
  sample.returns.assign(size, 0);
  // The next token's discounted value. For the last token, it is the sample's reward.
  double next_value = reward;
  double next_advantage = 0;  // the next token's advantage, times gamma and lambda
  for (std::size_t index = size; index-- > 0;) {
    if (!sample.mask[index]) continue;
    const double value = sample.values.empty() ? 0 : sample.values[index];
    const double advantage = kl_reward(config, sample, index) + call_rewards[index] + next_value -
                             value + next_advantage;
    sample.advantages[index] = static_cast<float>(advantage);
    sample.returns[index] = static_cast<float>(advantage + value);
    next_value = config.gamma * value;
    next_advantage = config.gamma * config.lambda * advantage;
  }
  average_advantages(sample);
}

void append_trained_episodes(schema::Group& group, std::vector<Episode>& episodes) {
  for (const Episode episode : schema::list_episodes(group.samples)) {
    if (episode.front().reward && !group.is_spare()) episodes.push_back(episode);
  }
}

// Normalises the advantages of the samples' tokens to a mean of 0 and a variance of 1.
void whiten(const std::vector<Episode>& episodes) {
  std::vector<schema::Sample*> samples;
  for (schema::Sample& sample : episodes | std::views::join) samples.push_back(&sample);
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
  std::vector<double> call_rewards;
  for (const schema::Sample& sample : group.samples) {
    if (!sample.reward) continue;
    rewards.push_back(*sample.reward);
    for (const schema::AgentCall& call : sample.calls) call_rewards.push_back(call.reward);
  }
  return are_equal(rewards) && are_equal(call_rewards);
}

void assign_advantages(const AdvantageConfig& config, schema::Group& group) {
  std::vector<Episode> episodes;
  append_trained_episodes(group, episodes);
  if (config.compares_samples()) {
    assign_group_relative(config, episodes);
    return;
  }
  for (const Episode episode : episodes) {
    for (schema::Sample& sample : episode)
      assign_gae(config, sample, final_reward(config, episode));
  }
}

void scale_over_batch(const AdvantageConfig& config, std::deque<schema::Group>& batch) {
  std::vector<Episode> episodes;
  for (schema::Group& group : batch) append_trained_episodes(group, episodes);
  if (config.scale == AdvantageScale::batch) {
    whiten(episodes);
    return;
  }
  std::vector<double> values;
  for (const Episode episode : episodes) {
    double advantage = 0;
    for (const schema::Sample& sample : episode)
      advantage += sample.episode_share * sample.advantage;
    values.push_back(config.scale == AdvantageScale::batch_rewards ? total_reward(config, episode)
                                                                   : advantage);
  }
  if (are_equal(values)) return;
  // Advantages under a group baseline have a mean of 0 already.
  const double divisor = mean_and_std(values).deviation + config.epsilon;
  for (schema::Sample& sample : episodes | std::views::join) {
    sample.advantage /= divisor;
    for (float& advantage : sample.advantages) advantage = static_cast<float>(advantage / divisor);
  }
}

}  // namespace rollmesh::algorithms
