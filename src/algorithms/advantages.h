#pragma once

#include <deque>

#include "algorithms/kl_estimator.h"
#include "schema/rollout.h"

namespace rollmesh::algorithms {

// What is subtracted from a reward. `group` and `leave_one_out` give a sample one advantage. `none`
// and `critic` give each of its tokens one.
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
  // DAPO's overlong penalty grows from 0 to `overlong_penalty` over this range of completion
  // lengths.
  Range overlong;
  double overlong_penalty = 0;

  [[nodiscard]] bool compares_samples() const {
    return baseline == Baseline::group || baseline == Baseline::leave_one_out;
  }
};

// Whether all of a group's rewards are equal. Samples without a reward are ignored.
bool has_equal_rewards(const schema::Group& group);

// Sets the advantages of a group's samples, apart from the scaling over a batch, which `whiten`
// does. A sample with no reward gets exactly 0. With a group baseline, so do samples with equal
// rewards.
void assign_advantages(const AdvantageConfig& config, schema::Group& group);

// Normalises the advantages of a batch's trained tokens to a mean of 0 and a variance of 1.
void whiten(std::deque<schema::Group>& batch);

}  // namespace rollmesh::algorithms
