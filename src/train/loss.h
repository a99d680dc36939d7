#pragma once

#include <cmath>

#include "base/json.h"
#include "spec/rollout.h"

namespace rollmesh::train {

// What a sample is to an update.
enum class Part {
  none,     // left out, of the denominator too
  counted,  // its loss and gradient are exactly 0, so it is not computed
  trained,
};

struct TokenLoss {
  double value = 0;
  double slope = 0;  // its derivative by the token's log-probability
};

// The k3 estimate of the divergence: exp(d) - d - 1, for d = reference - log_prob.
inline TokenLoss k3(double log_prob, double reference) {
  const double difference = reference - log_prob;
  return {.value = std::expm1(difference) - difference, .slope = -std::expm1(difference)};
}

// How an update's token losses become one number.
enum class Aggregation { token_mean, seq_mean_token_mean, seq_mean_token_sum };

// What an algorithm minimises.
class Loss {
 public:
  virtual ~Loss() = default;

  // What a worker makes the same loss from.
  [[nodiscard]] virtual Json describe() const = 0;
  [[nodiscard]] virtual Aggregation aggregation() const = 0;
  [[nodiscard]] virtual Part part_of(const spec::Sample& sample) const = 0;
  // Only asked about tokens under the mask.
  [[nodiscard]] virtual TokenLoss at(const spec::Sample& sample, int64_t index,
                                     double log_prob) const = 0;
};

}  // namespace rollmesh::train
