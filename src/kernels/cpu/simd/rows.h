#pragma once

#include "kernels/cpu/simd/vector.h"

// Operations on one token's row. A sum runs lane by lane along the row, then over the lanes.
namespace rollmesh::kernels::cpu::ROLLMESH_VARIANT {

class Standardized {
 public:
  explicit Standardized(const NormRow& row) : x_(row.x) {
    const auto size = static_cast<float>(row.size);
    if (row.kind.centered) {
      Vec sum = {};
      for_each_vector(row.size, [&](int64_t at, int64_t count) { sum += load(x_ + at, count); });
      mean_ = sum_lanes(sum) / size;
    }
    Vec squares = {};
    for_each_vector(row.size, [&](int64_t at, int64_t count) {
      const Vec x = centered(at, count);
      squares = multiply_add(x, x, squares);
    });
    scale_ = 1 / __builtin_sqrtf((sum_lanes(squares) / size) + row.kind.epsilon);
  }

  [[nodiscard]] float scale() const { return scale_; }
  Vec operator()(int64_t at, int64_t count) const { return centered(at, count) * scale_; }

 private:
  [[nodiscard]] Vec centered(int64_t at, int64_t count) const {
    return load(x_ + at, count, mean_) - mean_;
  }

  const float* x_;
  float mean_ = 0;
  float scale_ = 0;
};

inline void norm(const NormRow& row, const float* bias, float* y) {
  const Standardized unit(row);
  for_each_vector(row.size, [&](int64_t at, int64_t count) {
    const Vec scaled = unit(at, count) * load(row.weight + at, count);
    store(y + at, bias != nullptr ? scaled + load(bias + at, count) : scaled, count);
  });
}

inline void norm_backward(const NormRow& row, const float* dy, const float* skip, float* dx,
                          float* weight_grad) {
  const Standardized unit(row);
  const auto unit_grad = [&](int64_t at, int64_t count) {
    return load(dy + at, count) * load(row.weight + at, count);
  };
  Vec sum = {};
  Vec overlap = {};
  for_each_vector(row.size, [&](int64_t at, int64_t count) {
    sum += unit_grad(at, count);
    overlap = multiply_add(unit_grad(at, count), unit(at, count), overlap);
  });
  const float shift = row.kind.centered ? sum_lanes(sum) / static_cast<float>(row.size) : 0;
  const float along = sum_lanes(overlap) / static_cast<float>(row.size);
  for_each_vector(row.size, [&](int64_t at, int64_t count) {
    const Vec x = unit(at, count);
    const Vec grad = (unit_grad(at, count) - shift - (x * along)) * unit.scale();
    store(dx + at, skip != nullptr ? grad + load(skip + at, count) : grad, count);
    store(weight_grad + at, multiply_add(load(dy + at, count), x, load(weight_grad + at, count)),
          count);
  });
}

// The sigmoid that multiplies x. The exponent is kept negative, so nothing overflows.
inline Vec openness(Vec x, ActivationOptions kind) {
  const Vec u = x * multiply_add(x * x, splat(kind.cubic), splat(kind.linear));
  const Vec small = exp(u > 0 ? -u : u);
  return (u > 0 ? splat(1) : small) / (small + 1);
}

inline void activate(const float* x, int64_t size, ActivationOptions kind, float* y) {
  for_each_vector(size, [&](int64_t at, int64_t count) {
    const Vec input = load(x + at, count);
    const Vec output = input * openness(input, kind);
    store(y + at, kind.gated ? output * load(x + size + at, count) : output, count);
  });
}

inline void activate_backward(const float* dy, const float* x, int64_t size, ActivationOptions kind,
                              float* dx) {
  for_each_vector(size, [&](int64_t at, int64_t count) {
    const Vec input = load(x + at, count);
    const Vec open = openness(input, kind);
    const Vec steepness = multiply_add(input * input, splat(3 * kind.cubic), splat(kind.linear));
    const Vec slope = multiply_add(input * open * (1 - open), steepness, open);
    Vec grad = load(dy + at, count);
    if (kind.gated) {
      store(dx + size + at, grad * input * open, count);
      grad *= load(x + size + at, count);
    }
    store(dx + at, grad * slope, count);
  });
}

inline void rotate(const float* x, const float* cos, const float* sin, int64_t pairs, float* y) {
  for_each_vector(pairs, [&](int64_t at, int64_t count) {
    const Vec first = load(x + at, count);
    const Vec second = load(x + pairs + at, count);
    const Vec c = load(cos + at, count);
    const Vec s = load(sin + at, count);
    store(y + at, (first * c) - (second * s), count);
    store(y + pairs + at, (second * c) + (first * s), count);
  });
}

}  // namespace rollmesh::kernels::cpu::ROLLMESH_VARIANT
