#pragma once

#include <deque>
#include <limits>

#include "algorithms/kl_estimator.h"
#include "schema/rollout.h"

namespace rollmesh::algorithms {

// What is subtracted from a reward. `group` (GRPO) and `leave_one_out` (RLOO) give each sample one
// advantage. `none` and `critic` (PPO) give each token an advantage of its own, by GAE.
enum class Baseline { group, leave_one_out, none, critic };
// The standard deviation that divides the advantages.
enum class AdvantageScale {
  group,  // of the group's rewards
  batch,  // of the advantages of the batch's tokens, which are centred too
  // These two need a baseline that compares samples:
  batch_rewards,  // of the batch's rewards
  batch_samples,  // of the advantages of the batch's samples
  none,
};

// How rewards become advantages. docs/reference/maths.md has the formulas.
struct AdvantageConfig {
  Baseline baseline = Baseline::group;
  AdvantageScale scale = AdvantageScale::group;
  double epsilon = 1e-6;
  double gamma = 1;
  double lambda = 1;
  double kl = 0;  // the coefficient of a KL penalty that is subtracted from the reward
  KlEstimator kl_estimator = KlEstimator::k1;
  // DAPO's overlong penalty, which is subtracted from the reward. It is 0 up to a completion length
  // of `overlong.first` tokens, and rises linearly to `overlong_penalty` at `overlong.end()`.
  Range overlong;
  double overlong_penalty = 0;
  // Rewards are clipped to this range before any penalty.
  double min_reward = -std::numeric_limits<double>::infinity();
  double max_reward = std::numeric_limits<double>::infinity();

  [[nodiscard]] bool scales_over_batch() const {
    return scale != AdvantageScale::group && scale != AdvantageScale::none;
  }
  [[nodiscard]] bool compares_samples() const {
    return baseline == Baseline::group || baseline == Baseline::leave_one_out;
  }
};

// Whether all of a group's rewards are equal, and so are those of its agents' calls. Samples
// without a reward are ignored.
bool has_equal_rewards(const schema::Group& group);

// Sets the advantages of a group's samples, apart from the scaling over a batch, which
// `scale_over_batch` does. A sample with no reward keeps an advantage of exactly 0. With a group
// baseline, so does every sample of a group whose rewards are all equal after the overlong and KL
// penalties.
void assign_advantages(const AdvantageConfig& config, schema::Group& group);

// Applies an `AdvantageScale` that needs the whole batch to its trained samples.
void scale_over_batch(const AdvantageConfig& config, std::deque<schema::Group>& batch);

}  // namespace rollmesh::algorithms
