#pragma once

#include <cmath>

namespace rollmesh::algorithms {

// Schulman's estimators of the policy's KL divergence from the reference, from one sampled token.
enum class KlEstimator {
  k1,
  k2,
  k3,
  k3_weighted,  // k3 times the token's importance ratio, which has a gradient too, as in TRL
  k3_clamped,   // k3, capped at `k3_limit`, as in verl
};

inline constexpr double k3_limit = 10;

struct KlEstimate {
  double value;
  double grad;  // the derivative of `value` with respect to the token's log-probability
};

// `reference` is the token's log-probability under the reference model. `ratio` is its importance
// ratio, which only `k3_weighted` reads.
inline KlEstimate estimate_kl(KlEstimator kind, double log_prob, double reference,
                              double ratio = 1) {
  const double log_ratio = log_prob - reference;
  if (kind == KlEstimator::k1) return {log_ratio, 1};
  if (kind == KlEstimator::k2) return {log_ratio * log_ratio / 2, log_ratio};
  const double k3 = std::expm1(-log_ratio) + log_ratio;
  if (kind == KlEstimator::k3_weighted) return {ratio * k3, ratio * log_ratio};
  if (kind == KlEstimator::k3_clamped && k3 > k3_limit) return {k3_limit, 0};
  return {k3, -std::expm1(-log_ratio)};
}

}  // namespace rollmesh::algorithms
