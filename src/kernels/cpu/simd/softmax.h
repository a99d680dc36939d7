#pragma once

#include "kernels/cpu/simd/vector.h"

namespace rollmesh::kernels::cpu::ROLLMESH_VARIANT {

// A lane is a query, so each sum runs over that query's keys in order of position. Keys that it
// does not see add exact zeros.
inline void softmax_columns(const Scores& scores, const std::int32_t* first,
                            const std::int32_t* last) {
  const int64_t stride = scores.columns;
  const int64_t keys = scores.keys;
  const float scale = scores.scale;
  for (int64_t column = 0; column < stride; column += lanes) {
    float* const top = scores.data + column;
    const auto from = load<Ints>(first + column);
    const auto to = load<Ints>(last + column);
    Vec largest = splat(minus_infinity);
    Ints position = {};
    for (int64_t key = 0; key < keys; ++key, position += 1) {
      const Vec score = ((position >= from) & (position <= to)) ? load(top + (key * stride))
                                                                : splat(minus_infinity);
      store(top + (key * stride), score);
      largest = greater(largest, score);
    }
    Vec sum = {};
    for (int64_t key = 0; key < keys; ++key) {
      const Vec weight = exp((load(top + (key * stride)) - largest) * scale);
      store(top + (key * stride), weight);
      sum += weight;
    }
    const Vec share = 1 / sum;
    for (int64_t key = 0; key < keys; ++key) {
      store(top + (key * stride), load(top + (key * stride)) * share);
    }
  }
}

inline void softmax_columns_backward(const Scores& probs, float* grads) {
  const int64_t stride = probs.columns;
  const int64_t end = probs.keys * stride;
  for (int64_t column = 0; column < stride; column += lanes) {
    Vec mean = {};
    for (int64_t at = column; at < end; at += stride) {
      mean = multiply_add(load(probs.data + at), load(grads + at), mean);
    }
    for (int64_t at = column; at < end; at += stride) {
      store(grads + at, load(probs.data + at) * (load(grads + at) - mean) * probs.scale);
    }
  }
}

inline float largest(const float* x, int64_t size) {
  Vec best = splat(minus_infinity);
  for_each_vector(size, [&](int64_t at, int64_t count) {
    best = greater(best, load(x + at, count, minus_infinity));
  });
  float result = minus_infinity;
  for (int64_t lane = 0; lane < lanes; ++lane) result = best[lane] > result ? best[lane] : result;
  return result;
}

inline float exponentiate(const float* x, int64_t size, float shift, float scale, float factor,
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
