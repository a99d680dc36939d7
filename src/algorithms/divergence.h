#pragma once

#include <cmath>

namespace rollmesh::algorithms {

// Estimates of the KL divergence from the reference, from one sampled token.
enum class Divergence { k1, k2, k3 };

struct Estimate {
  double value;
  double slope;  // by the log-probability
};

inline Estimate estimate(Divergence kind, double log_prob, double reference) {
  const double excess = log_prob - reference;
  if (kind == Divergence::k1) return {excess, 1};
  if (kind == Divergence::k2) return {excess * excess / 2, excess};
  return {std::expm1(-excess) + excess, -std::expm1(-excess)};
}

}  // namespace rollmesh::algorithms
