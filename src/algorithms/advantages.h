#pragma once

#include <deque>

#include "algorithms/kl_estimator.h"
#include "schema/rollout.h"

namespace rollmesh::algorithms {

// With the first two, a sample has one advantage. With the others, each of its tokens has one.
enum class Baseline { group, leave_one_out, none, critic };
enum class AdvantageScale { group, batch, none };

// How rewards become advantages. docs/reference/maths.md has the formulas.
struct AdvantageConfig {
  Baseline baseline = Baseline::group;
  AdvantageScale scale = AdvantageScale::group;
  double epsilon = 1e-6;
  double gamma = 1;
  double lambda = 1;
  double kl = 0;  // in the reward
  KlEstimator divergence = KlEstimator::k1;
  Range overlong;  // the lengths over which a penalty grows from nothing
  double overlong_penalty = 0;

  [[nodiscard]] bool compares_samples() const {
    return baseline == Baseline::group || baseline == Baseline::leave_one_out;
  }
};

// Whether no two of its rewards differ.
bool has_equal_rewards(const schema::Group& group);

// All but the scaling over a batch. A sample with no reward gets exactly 0, as do all where a
// group's are compared and are equal.
void assign_advantages(const AdvantageConfig& estimator, schema::Group& group);

// Gives the trained tokens' advantages a mean of 0 and a variance of 1.
void whiten(std::deque<schema::Group>& batch);

}  // namespace rollmesh::algorithms
