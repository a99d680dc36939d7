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

// These loops are left to the compiler's vectoriser. Every operation in them is correctly rounded
// and elementwise, so the result does not depend on how they are vectorised.
inline void optimizer_step(const OptimizerBlock& block, const OptimizerStep& shared_step) {
  const OptimizerStep step = shared_step;  // a local copy, which the stores below cannot alias
  const auto [master, grad, mean, square, size] = block;
  if (mean == nullptr) {
    for (int64_t at = 0; at < size; ++at) {
      master[at] = (master[at] * step.decay) - (step.rate * (grad[at] * step.gradient_scale));
      grad[at] = 0;
    }
    return;
  }
  for (int64_t at = 0; at < size; ++at) {
    const float g = grad[at] * step.gradient_scale;
    const float m = mean[at] + (step.mean_weight * (g - mean[at]));
    const float v = (square[at] * (1 - step.square_weight)) + (step.square_weight * g * g);
    const float direction = m / ((__builtin_sqrtf(v) * step.square_scale) + step.epsilon);
    master[at] = (master[at] * step.decay) - (step.rate * direction);
    mean[at] = m;
    square[at] = v;
    grad[at] = 0;
  }
}

}  // namespace rollmesh::kernels::cpu::ROLLMESH_VARIANT
