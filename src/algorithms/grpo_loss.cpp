#include "algorithms/grpo_loss.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace rollmesh::algorithms {

void assign_advantages(spec::Group& group) {
  constexpr double epsilon = 1e-6;
  std::vector<double> rewards;
  for (spec::Sample& sample : group.samples) {
    sample.advantage = 0;
    if (sample.reward) rewards.push_back(*sample.reward);
  }
  // The mean of equal numbers can round to another number.
  if (std::ranges::adjacent_find(rewards, std::not_equal_to{}) == rewards.end()) return;

  const auto count = static_cast<double>(rewards.size());
  const double mean = std::accumulate(rewards.begin(), rewards.end(), 0.0) / count;
  double spread = 0;
  for (const double reward : rewards) spread = std::hypot(spread, reward - mean);
  const double deviation = spread / std::sqrt(count - 1);
  for (spec::Sample& sample : group.samples) {
    if (sample.reward) sample.advantage = (*sample.reward - mean) / (deviation + epsilon);
  }
}

ROLLMESH_JSON(GrpoObjective, aggregation, clip_low, clip_high, kl)

Json GrpoLoss::describe() const { return objective_; }

std::unique_ptr<train::Loss> make_loss(const Json& description) {
  return std::make_unique<GrpoLoss>(description.get<GrpoObjective>());
}

train::Part GrpoLoss::part_of(const spec::Sample& sample) const {
  if (!sample.reward) return train::Part::none;
  return sample.advantage == 0 && objective_.kl == 0 ? train::Part::counted : train::Part::trained;
}

train::TokenLoss GrpoLoss::at(const spec::Sample& sample, int64_t index, double log_prob) const {
  const double ratio = std::exp(log_prob - sample.log_probs[index]);
  const double plain = -sample.advantage * ratio;
  const double clipped =
      -sample.advantage * std::clamp(ratio, 1 - objective_.clip_low, 1 + objective_.clip_high);
  train::TokenLoss loss =
      clipped > plain ? train::TokenLoss{clipped, 0} : train::TokenLoss{plain, plain};
  if (objective_.kl > 0) {
    const train::TokenLoss divergence = train::k3(log_prob, sample.reference_log_probs[index]);
    loss.value += objective_.kl * divergence.value;
    loss.slope += objective_.kl * divergence.slope;
  }
  return loss;
}

}  // namespace rollmesh::algorithms
