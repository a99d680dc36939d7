#pragma once

#include "kernels/cpu/simd/vector.h"

namespace rollmesh::kernels::cpu::ROLLMESH_VARIANT {

// Calls body(at, vector) for `Vectors` vectors of each row of scores, where `at` counts from the
// first of them in the first row. The scores of a long sequence do not fit the cache, so it matters
// that they are visited in the order of memory.
template <int Vectors, class Body>
[[gnu::always_inline]] inline void for_each_key(int64_t keys, int64_t stride, const Body& body) {
  for (int64_t key = 0; key < keys; ++key) {
#pragma GCC unroll 6
    for (int64_t v = 0; v < Vectors; ++v) body((key * stride) + (v * lanes), v, key);
  }
}

// NOLINTBEGIN(*-avoid-c-arrays): std::array drops a vector type's attributes.
template <int Vectors>
void softmax_vectors(const AttentionScores& scores, int64_t column, const std::int32_t* first,
                     const std::int32_t* last) {
  float* const data = scores.data + column;
  float* const sinks = scores.sinks != nullptr ? scores.sinks + column : nullptr;
  const float scale = scores.scale;
  const auto sink = [&](int64_t v) { return load(sinks + (v * lanes)) / scale; };
  Vec max_scores[Vectors];
  for (int64_t v = 0; v < Vectors; ++v)
    max_scores[v] = sinks != nullptr ? sink(v) : splat(minus_infinity);
  for_each_key<Vectors>(scores.keys, scores.columns, [&](int64_t at, int64_t v, int64_t key) {
    const Ints position = Ints{} + static_cast<std::int32_t>(key);
    const Ints is_hidden = (position < load<Ints>(first + column + (v * lanes))) |
                           (position > load<Ints>(last + column + (v * lanes)));
    const Vec score = is_hidden != 0 ? splat(minus_infinity) : load(data + at);
    store(data + at, score);
    max_scores[v] = vector_max(max_scores[v], score);
  });
  Vec sums[Vectors] = {};
  for (int64_t v = 0; sinks != nullptr && v < Vectors; ++v) {
    sums[v] = exp((sink(v) - max_scores[v]) * scale);
    store(sinks + (v * lanes), sums[v]);
  }
  for_each_key<Vectors>(scores.keys, scores.columns, [&](int64_t at, int64_t v, int64_t) {
    const Vec weight = exp((load(data + at) - max_scores[v]) * scale);
    store(data + at, weight);
    sums[v] += weight;
  });
  Vec inverses[Vectors];
  for (int64_t v = 0; v < Vectors; ++v) {
    inverses[v] = 1 / sums[v];
    if (sinks != nullptr) store(sinks + (v * lanes), load(sinks + (v * lanes)) * inverses[v]);
  }
  for_each_key<Vectors>(scores.keys, scores.columns, [&](int64_t at, int64_t v, int64_t) {
    store(data + at, load(data + at) * inverses[v]);
  });
}

template <int Vectors>
void softmax_vectors_backward(const AttentionScores& probs, int64_t column, float* all_grads) {
  const float* const data = probs.data + column;
  float* const grads = all_grads + column;
  const float scale = probs.scale;
  Vec means[Vectors] = {};
  for_each_key<Vectors>(probs.keys, probs.columns, [&](int64_t at, int64_t v, int64_t) {
    means[v] = multiply_add(load(data + at), load(grads + at), means[v]);
  });
  for (int64_t v = 0; probs.sinks != nullptr && v < Vectors; ++v) {
    float* const sinks = probs.sinks + column + (v * lanes);
    store(sinks, -load(sinks) * means[v]);
  }
  for_each_key<Vectors>(probs.keys, probs.columns, [&](int64_t at, int64_t v, int64_t) {
    store(grads + at, load(data + at) * (load(grads + at) - means[v]) * scale);
  });
}
// NOLINTEND(*-avoid-c-arrays)

// Computes attention's masked softmax. Each lane holds one query, whose sum runs over its keys in
// order of position. Masked keys add exact zeros, so the sum does not depend on the other queries
// of the panel.
inline void softmax_columns(const AttentionScores& scores, const std::int32_t* first,
                            const std::int32_t* last) {
  int64_t column = 0;
  for (; column + (6 * lanes) <= scores.columns; column += 6 * lanes)
    softmax_vectors<6>(scores, column, first, last);
  for (; column + (3 * lanes) <= scores.columns; column += 3 * lanes)
    softmax_vectors<3>(scores, column, first, last);
  for (; column < scores.columns; column += lanes) softmax_vectors<1>(scores, column, first, last);
}

inline void softmax_columns_backward(const AttentionScores& probs, float* grads) {
  int64_t column = 0;
  for (; column + (6 * lanes) <= probs.columns; column += 6 * lanes)
    softmax_vectors_backward<6>(probs, column, grads);
  for (; column + (3 * lanes) <= probs.columns; column += 3 * lanes)
    softmax_vectors_backward<3>(probs, column, grads);
  for (; column < probs.columns; column += lanes) softmax_vectors_backward<1>(probs, column, grads);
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
