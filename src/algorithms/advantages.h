#pragma once

#include <deque>

#include "algorithms/divergence.h"
#include "spec/rollout.h"

namespace rollmesh::algorithms {

// With the first two, a sample has one advantage. With the others, each of its tokens has one.
enum class Baseline { group, leave_one_out, none, critic };
enum class Scale { group, batch, none };

// How rewards become advantages. docs/reference/maths.md has the formulas.
struct Estimator {
  Baseline baseline = Baseline::group;
  Scale scale = Scale::group;
  double epsilon = 1e-6;
  double gamma = 1;
  double lambda = 1;
  double kl = 0;  // in the reward
  Divergence divergence = Divergence::k1;
  Range overlong;  // the lengths over which a penalty grows from nothing
  double overlong_penalty = 0;

  [[nodiscard]] bool compares_samples() const {
    return baseline == Baseline::group || baseline == Baseline::leave_one_out;
  }
};

// Whether no two of its rewards differ.
bool is_flat(const spec::Group& group);

// All but the scaling over a batch. A sample with no reward gets exactly 0, as do all where a
// group's are compared and are equal.
void assign_advantages(const Estimator& estimator, spec::Group& group);

// Gives the trained tokens' advantages a mean of 0 and a variance of 1.
void whiten(std::deque<spec::Group>& batch);

}  // namespace rollmesh::algorithms
