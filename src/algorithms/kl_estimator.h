#pragma once

#include <cmath>

namespace rollmesh::algorithms {

// Estimates of the KL divergence from the reference, from one sampled token.
enum class KlEstimator {
  k1,
  k2,
  k3,
  k3_weighted,  // by the token's ratio, with a gradient through that, as in TRL
  k3_clamped,   // as in verl
};

inline constexpr double k3_limit = 10;

struct KlEstimate {
  double value;
  double grad;  // by the log-probability
};

// `ratio` is the token's probability over its old one.
inline KlEstimate estimate_kl(KlEstimator kind, double log_prob, double reference,
                              double ratio = 1) {
  const double excess = log_prob - reference;
  if (kind == KlEstimator::k1) return {excess, 1};
  if (kind == KlEstimator::k2) return {excess * excess / 2, excess};
  const double k3 = std::expm1(-excess) + excess;
  if (kind == KlEstimator::k3_weighted) return {ratio * k3, ratio * excess};
  if (kind == KlEstimator::k3_clamped && k3 > k3_limit) return {k3_limit, 0};
  return {k3, -std::expm1(-excess)};
}

}  // namespace rollmesh::algorithms
