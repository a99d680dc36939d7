#pragma once

#include <deque>

#include "algorithms/kl_estimator.h"
#include "schema/rollout.h"

namespace rollmesh::algorithms {

// What is subtracted from a reward. `group` (GRPO) and `leave_one_out` (RLOO) give each sample one
// advantage. `none` and `critic` (PPO) give each token an advantage of its own, by GAE.
enum class Baseline { group, leave_one_out, none, critic };
// Over which samples the standard deviation that divides the advantages is taken.
enum class AdvantageScale { group, batch, none };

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

  [[nodiscard]] bool compares_samples() const {
    return baseline == Baseline::group || baseline == Baseline::leave_one_out;
  }
};

// Whether all of a group's rewards are equal. Samples without a reward are ignored.
bool has_equal_rewards(const schema::Group& group);

// Sets the advantages of a group's samples, apart from the scaling over a batch, which `whiten`
// does. A sample with no reward keeps an advantage of exactly 0. With a group baseline, so does
// every sample of a group whose rewards are all equal after the overlong and KL penalties.
void assign_advantages(const AdvantageConfig& config, schema::Group& group);

// Normalises the advantages of a batch's trained tokens to a mean of 0 and a variance of 1.
void whiten(std::deque<schema::Group>& batch);

}  // namespace rollmesh::algorithms
