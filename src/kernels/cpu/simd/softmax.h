#pragma once

#include "kernels/cpu/simd/vector.h"

namespace rollmesh::kernels::cpu::ROLLMESH_VARIANT {

// Computes attention's masked softmax. Each lane holds one query, whose sum runs over its keys in
// order of position. Masked keys add exact zeros, so the sum does not depend on the other queries
// of the panel.
inline void softmax_columns(const AttentionScores& scores, const std::int32_t* first,
                            const std::int32_t* last) {
  const int64_t stride = scores.columns;
  const int64_t keys = scores.keys;
  const float scale = scores.scale;
  for (int64_t column = 0; column < stride; column += lanes) {
    float* const column_start = scores.data + column;
    const auto from = load<Ints>(first + column);
    const auto to = load<Ints>(last + column);
    const Vec sink =
        scores.sinks != nullptr ? load(scores.sinks + column) / scale : splat(minus_infinity);
    Vec max_score = sink;
    Ints position = {};
    for (int64_t key = 0; key < keys; ++key, position += 1) {
      const Vec score = ((position >= from) & (position <= to))
                            ? load(column_start + (key * stride))
                            : splat(minus_infinity);
      store(column_start + (key * stride), score);
      max_score = vector_max(max_score, score);
    }
    const Vec sink_weight = scores.sinks != nullptr ? exp((sink - max_score) * scale) : Vec{};
    Vec sum = sink_weight;
    for (int64_t key = 0; key < keys; ++key) {
      const Vec weight = exp((load(column_start + (key * stride)) - max_score) * scale);
      store(column_start + (key * stride), weight);
      sum += weight;
    }
    const Vec inverse_sum = 1 / sum;
    if (scores.sinks != nullptr) store(scores.sinks + column, sink_weight * inverse_sum);
    for (int64_t key = 0; key < keys; ++key) {
      store(column_start + (key * stride), load(column_start + (key * stride)) * inverse_sum);
    }
  }
}

inline void softmax_columns_backward(const AttentionScores& probs, float* grads) {
  const int64_t stride = probs.columns;
  const int64_t end = probs.keys * stride;
  for (int64_t column = 0; column < stride; column += lanes) {
    Vec mean = {};
    for (int64_t at = column; at < end; at += stride) {
      mean = multiply_add(load(probs.data + at), load(grads + at), mean);
    }
    if (probs.sinks != nullptr) store(probs.sinks + column, -load(probs.sinks + column) * mean);
    for (int64_t at = column; at < end; at += stride) {
      store(grads + at, load(probs.data + at) * (load(grads + at) - mean) * probs.scale);
    }
  }
}

// NaN is ignored. Vectors are compared in groups, since each comparison waits for the one before.
inline float row_max(const float* x, int64_t size) {
  Vec best = splat(minus_infinity);
  int64_t first = 0;
  for (; first + (4 * lanes) <= size; first += 4 * lanes) {
    Vec group = splat(minus_infinity);
#pragma GCC unroll 4
    for (int64_t at = 0; at < 4; ++at) group = vector_max(load(x + first + (at * lanes)), group);
    best = vector_max(group, best);
  }
  for_each_vector(size - first, [&](int64_t at, int64_t count) {
    best = vector_max(load(x + first + at, count, minus_infinity), best);
  });
  float result = minus_infinity;
  for (int64_t lane = 0; lane < lanes; ++lane) result = best[lane] > result ? best[lane] : result;
  return result;
}

inline void mask_below(float* x, int64_t size, float cut, bool masks_equal) {
  for_each_vector(size, [&](int64_t at, int64_t count) {
    const Vec values = load(x + at, count);
    const Ints is_masked = masks_equal ? values <= cut : values < cut;
    store(x + at, is_masked != 0 ? splat(minus_infinity) : values, count);
  });
}

inline float exp_and_sum(const float* x, int64_t size, float shift, float scale, float factor,
                         float* y) {
  Vec sum = {};
  for_each_vector(size, [&](int64_t at, int64_t count) {
    const Vec weight = exp((load(x + at, count, minus_infinity) - shift) * scale) * factor;
    if (y != nullptr) store(y + at, weight, count);
    sum += weight;
  });
  return sum_lanes(sum);
}

}  // namespace rollmesh::kernels::cpu::ROLLMESH_VARIANT
