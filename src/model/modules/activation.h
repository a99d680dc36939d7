#pragma once

#include <numbers>

#include "kernels/options.h"
#include "schema/blocks/mlp_spec.h"

namespace rollmesh::model {

inline kernels::ActivationOptions make_activation_options(schema::ActivationFunction function,
                                                          bool is_gated) {
  if (function == schema::ActivationFunction::silu) return {.gated = is_gated};
  // The kernels compute x * sigmoid(linear * x + cubic * x^3). The tanh form of GELU is x *
  // sigmoid(2u), with u = sqrt(2 / pi) * (x + 0.044715 x^3).
  constexpr double linear = 2 * std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
  return {.linear = static_cast<float>(linear),
          .cubic = static_cast<float>(0.044715 * linear),
          .gated = is_gated};
}

}  // namespace rollmesh::model
