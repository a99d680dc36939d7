#pragma once

#include "kernels/cpu/simd/vector.h"

namespace rollmesh::kernels::cpu::ROLLMESH_VARIANT {

inline float sum_squares(const float* x, int64_t size) {
  Vec sum = {};
  for_each_vector(size, [&](int64_t at, int64_t count) {
    const Vec values = load(x + at, count);
    sum = multiply_add(values, values, sum);
  });
  return sum_lanes(sum);
}

// Applies SGD or AdamW. The loops are left to the compiler's vectoriser. Every operation in them is
// correctly rounded and elementwise, so the result does not depend on how they are vectorised.
inline void optimizer_step(const OptimizerBlock& block, const OptimizerStep& shared_step) {
  const OptimizerStep step = shared_step;  // a local copy, which the stores below cannot alias
  const auto [master, grad, exp_avg, exp_avg_sq, size] = block;
  if (exp_avg == nullptr) {
    for (int64_t at = 0; at < size; ++at) {
      master[at] =
          (master[at] * step.decay_factor) - (step.step_size * (grad[at] * step.gradient_scale));
      grad[at] = 0;
    }
    return;
  }
  for (int64_t at = 0; at < size; ++at) {
    const float g = grad[at] * step.gradient_scale;
    const float m = exp_avg[at] + (step.one_minus_beta1 * (g - exp_avg[at]));
    const float v = (exp_avg_sq[at] * (1 - step.one_minus_beta2)) + (step.one_minus_beta2 * g * g);
    const float direction = m / ((__builtin_sqrtf(v) * step.denominator_scale) + step.epsilon);
    master[at] = (master[at] * step.decay_factor) - (step.step_size * direction);
    exp_avg[at] = m;
    exp_avg_sq[at] = v;
    grad[at] = 0;
  }
}

}  // namespace rollmesh::kernels::cpu::ROLLMESH_VARIANT
