#pragma once

#include <cmath>

namespace rollmesh::algorithms {

// Estimates of the KL divergence from the reference, from one sampled token.
enum class Divergence {
  k1,
  k2,
  k3,
  k3_weighted,  // by the token's ratio, with a gradient through that, as in TRL
  k3_clamped,   // as in verl
};

inline constexpr double k3_limit = 10;

struct Estimate {
  double value;
  double slope;  // by the log-probability
};

// `ratio` is the token's probability over its old one.
inline Estimate estimate(Divergence kind, double log_prob, double reference, double ratio = 1) {
  const double excess = log_prob - reference;
  if (kind == Divergence::k1) return {excess, 1};
  if (kind == Divergence::k2) return {excess * excess / 2, excess};
  const double k3 = std::expm1(-excess) + excess;
  if (kind == Divergence::k3_weighted) return {ratio * k3, ratio * excess};
  if (kind == Divergence::k3_clamped && k3 > k3_limit) return {k3_limit, 0};
  return {k3, -std::expm1(-excess)};
}

}  // namespace rollmesh::algorithms
