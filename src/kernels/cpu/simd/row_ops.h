#pragma once

#include "kernels/cpu/simd/vector.h"

// Norms, activations and RoPE on one token's row. A sum over a row is accumulated separately in
// each lane, and the lanes are added at the end.
namespace rollmesh::kernels::cpu::ROLLMESH_VARIANT {

inline void add_scaled(const float* x, float factor, int64_t size, float* sums) {
  for_each_vector(size, [&](int64_t at, int64_t count) {
    store(sums + at, multiply_add(load(x + at, count), splat(factor), load(sums + at, count)),
          count);
  });
}

// Computes a row's statistics once, and then yields its normalised values, before the norm's weight
// and bias, one vector at a time.
class NormalizedRow {
 public:
  explicit NormalizedRow(const NormRow& row) : x_(row.x) {
    const auto size = static_cast<float>(row.size);
    if (row.options.centered) {
      Vec sum = {};
      for_each_vector(row.size, [&](int64_t at, int64_t count) { sum += load(x_ + at, count); });
      mean_ = sum_lanes(sum) / size;
    }
    Vec squares = {};
    for_each_vector(row.size, [&](int64_t at, int64_t count) {
      const Vec x = centered(at, count);
      squares = multiply_add(x, x, squares);
    });
    scale_ = 1 / __builtin_sqrtf((sum_lanes(squares) / size) + row.options.epsilon);
  }

  [[nodiscard]] float scale() const { return scale_; }
  Vec operator()(int64_t at, int64_t count) const { return centered(at, count) * scale_; }

 private:
  // Lanes past `count` are filled with the mean, so they come out as 0 and add nothing to a sum.
  [[nodiscard]] Vec centered(int64_t at, int64_t count) const {
    return load(x_ + at, count, mean_) - mean_;
  }

  const float* x_;
  float mean_ = 0;
  float scale_ = 0;
};

inline void norm(const NormRow& row, const float* bias, float* y) {
  const NormalizedRow normalized(row);
  for_each_vector(row.size, [&](int64_t at, int64_t count) {
    const Vec scaled = normalized(at, count) * load(row.weight + at, count);
    store(y + at, bias != nullptr ? scaled + load(bias + at, count) : scaled, count);
  });
}

inline void norm_backward(const NormRow& row, const float* dy, const float* residual_grad,
                          float* dx, float* weight_grad) {
  const NormalizedRow normalized(row);
  const auto normalized_grad = [&](int64_t at, int64_t count) {
    return load(dy + at, count) * load(row.weight + at, count);
  };
  Vec sum = {};
  Vec dot = {};
  for_each_vector(row.size, [&](int64_t at, int64_t count) {
    sum += normalized_grad(at, count);
    dot = multiply_add(normalized_grad(at, count), normalized(at, count), dot);
  });
  const float mean_grad = row.options.centered ? sum_lanes(sum) / static_cast<float>(row.size) : 0;
  const float projection = sum_lanes(dot) / static_cast<float>(row.size);
  for_each_vector(row.size, [&](int64_t at, int64_t count) {
    const Vec x = normalized(at, count);
    const Vec grad =
        (normalized_grad(at, count) - mean_grad - (x * projection)) * normalized.scale();
    store(dx + at, residual_grad != nullptr ? grad + load(residual_grad + at, count) : grad, count);
    store(weight_grad + at, multiply_add(load(dy + at, count), x, load(weight_grad + at, count)),
          count);
  });
}

// `exp` is only given arguments of at most 0, so it cannot overflow.
inline Vec sigmoid_of(Vec u) {
  const Vec small = exp(u > 0 ? -u : u);
  return (u > 0 ? splat(1) : small) / (small + 1);
}

// Returns sigmoid(linear * x + cubic * x^3).
inline Vec activation_sigmoid(Vec x, ActivationOptions options) {
  return sigmoid_of(x * multiply_add(x * x, splat(options.cubic), splat(options.linear)));
}

// The derivative of the activation at `x`, given its `activation_sigmoid`.
inline Vec activation_slope(Vec x, Vec sigmoid, ActivationOptions options) {
  const Vec inner = multiply_add(x * x, splat(3 * options.cubic), splat(options.linear));
  return multiply_add(x * sigmoid * (1 - sigmoid), inner, sigmoid);
}

// Up to `lanes` gates and ups of a row in which they alternate, before and after clamping.
struct ClampedPairs {
  ClampedPairs(const float* x, int64_t count, float limit) {
    for (int64_t lane = 0; lane < count; ++lane) {
      raw_gate[lane] = x[2 * lane];
      raw_up[lane] = x[(2 * lane) + 1];
    }
    gate = raw_gate > limit ? splat(limit) : raw_gate;
    up = raw_up > limit ? splat(limit) : raw_up;
    up = up < -limit ? splat(-limit) : up;
  }

  Vec raw_gate = {};
  Vec raw_up = {};
  Vec gate;
  Vec up;
};

inline void activate_clamped(const float* x, int64_t size, ActivationOptions options, float* y) {
  for_each_vector(size, [&](int64_t at, int64_t count) {
    const ClampedPairs pairs(x + (2 * at), count, options.limit);
    store(y + at, pairs.gate * activation_sigmoid(pairs.gate, options) * (pairs.up + 1), count);
  });
}

inline void activate_clamped_backward(const float* dy, const float* x, int64_t size,
                                      ActivationOptions options, float* dx) {
  for_each_vector(size, [&](int64_t at, int64_t count) {
    const ClampedPairs pairs(x + (2 * at), count, options.limit);
    const Vec sigmoid = activation_sigmoid(pairs.gate, options);
    const Vec grad = load(dy + at, count);
    const Vec slope = (pairs.up + 1) * activation_slope(pairs.gate, sigmoid, options);
    const Vec gate_grad = pairs.gate == pairs.raw_gate ? grad * slope : Vec{};
    const Vec up_grad = pairs.up == pairs.raw_up ? grad * pairs.gate * sigmoid : Vec{};
    for (int64_t lane = 0; lane < count; ++lane) {
      dx[2 * (at + lane)] = gate_grad[lane];
      dx[(2 * (at + lane)) + 1] = up_grad[lane];
    }
  });
}

inline void activate(const float* x, int64_t size, ActivationOptions options, float* y) {
  if (options.limit > 0) {
    activate_clamped(x, size, options, y);
    return;
  }
  for_each_vector(size, [&](int64_t at, int64_t count) {
    const Vec input = load(x + at, count);
    const Vec output = input * activation_sigmoid(input, options);
    store(y + at, options.gated ? output * load(x + size + at, count) : output, count);
  });
}

inline void activate_backward(const float* dy, const float* x, int64_t size,
                              ActivationOptions options, float* dx) {
  if (options.limit > 0) {
    activate_clamped_backward(dy, x, size, options, dx);
    return;
  }
  for_each_vector(size, [&](int64_t at, int64_t count) {
    const Vec input = load(x + at, count);
    const Vec sigmoid = activation_sigmoid(input, options);
    Vec grad = load(dy + at, count);
    if (options.gated) {
      store(dx + size + at, grad * input * sigmoid, count);
      grad *= load(x + size + at, count);
    }
    store(dx + at, grad * activation_slope(input, sigmoid, options), count);
  });
}

inline void sigmoid_gate(const float* x, const float* gates, int64_t size, float* y) {
  for_each_vector(size, [&](int64_t at, int64_t count) {
    store(y + at, load(x + at, count) * sigmoid_of(load(gates + at, count)), count);
  });
}

inline void apply_rope(const float* x, const float* cos, const float* sin, int64_t pairs,
                       float* y) {
  for_each_vector(pairs, [&](int64_t at, int64_t count) {
    const Vec first = load(x + at, count);
    const Vec second = load(x + pairs + at, count);
    const Vec c = load(cos + at, count);
    const Vec s = load(sin + at, count);
    store(y + at, (first * c) - (second * s), count);
    store(y + pairs + at, (second * c) + (first * s), count);
  });
}

// Each result is two rounded products and their sum, so it has the same bits however the compiler
// vectorises the loop.
inline void apply_interleaved_rope(const float* x, const float* cos, const float* sin,
                                   int64_t pairs, float* y) {
  for (int64_t pair = 0; pair < pairs; ++pair) {
    const float first = x[2 * pair];
    const float second = x[(2 * pair) + 1];
    y[2 * pair] = (first * cos[pair]) + (second * -sin[pair]);
    y[(2 * pair) + 1] = (second * cos[pair]) + (first * sin[pair]);
  }
}

inline void soft_cap(float* x, int64_t size, float cap) {
  for_each_vector(size, [&](int64_t at, int64_t count) {
    const Vec u = load(x + at, count) / cap;
    const Vec small = exp((u > 0 ? -u : u) * 2);
    const Vec quotient = (u > 0 ? 1 - small : small - 1) / (1 + small);
    // 1 - small would lose most of its bits near 0, where the Taylor series of tanh is accurate.
    const Vec square = u * u;
    Vec series = multiply_add(square, splat(62.0F / 2835), splat(-17.0F / 315));
    series = multiply_add(series, square, splat(2.0F / 15));
    series = multiply_add(series, square, splat(-1.0F / 3));
    series = multiply_add(series * square, u, u);
    store(x + at, (square < splat(0.0625F) ? series : quotient) * cap, count);
  });
}

}  // namespace rollmesh::kernels::cpu::ROLLMESH_VARIANT
