#pragma once

#include "kernels/cpu/simd/convert.h"

// A product with so few tokens that a lane for each would leave most lanes idle. Here a lane is a
// row of the weights, which are transposed in registers as they pass. Each sum is the same chain as
// in `multiply`, so the bits are too.
namespace rollmesh::kernels::cpu::ROLLMESH_VARIANT {

// Of the next band, as many cache lines are fetched as a square holds. They lie in a few streams,
// each in the order of its addresses: one stream alone leaves a core's bandwidth partly unused.
inline constexpr int64_t square_lines = lanes * lanes / line_floats;
inline constexpr int64_t fetch_streams = lesser(4, square_lines);

// NOLINTBEGIN(*-avoid-c-arrays): std::array drops a vector type's attributes.
template <bool Pairs, int Tokens>
[[gnu::always_inline]] inline void add_square(Rows<const float> a, const float* const (&b)[Tokens],
                                              int64_t at, int64_t depth, Vec (&sums)[Tokens]) {
  Vec square[lanes];
#pragma GCC unroll 16
  for (int64_t row = 0; row < lanes; ++row)
    square[row] = load(a.data + (row * a.stride) + at, depth);
  turn(square);
#pragma GCC unroll 16
  for (int64_t step = 0; step < lanes; ++step) {
    if (step >= depth) break;
#pragma GCC unroll 8
    for (int64_t token = 0; token < Tokens; ++token) {
      const Vec factor = splat(b[token][at + step]);
      sums[token] = Pairs ? dot_add(square[step], factor, sums[token])
                          : multiply_add(square[step], factor, sums[token]);
    }
  }
}

template <bool Pairs, int Tokens>
[[gnu::noinline]] void multiply_band(const Thin& thin, int64_t first) {
  const Rows<const float> a = {thin.a.data + (first * thin.a.stride), thin.a.stride};
  const float* b[Tokens];
  for (int64_t token = 0; token < Tokens; ++token)
    b[token] = thin.b.data + (lesser(token, thin.tokens - 1) * thin.b.stride);
  const float* ahead = a.data + (lanes * a.stride);
  const int64_t stream_gap = lanes / fetch_streams * a.stride;
  int64_t along = 0;
  Vec sums[Tokens] = {};
  int64_t at = 0;
  for (; at + lanes <= thin.depth; at += lanes) {
    for (int64_t line = 0; line < square_lines; line += fetch_streams) {
      for (int64_t stream = 0; stream < fetch_streams; ++stream)
        fetch<Cache::second>(ahead + (stream * stream_gap) + along);
      along += line_floats;
      if (along >= thin.depth) {
        along = 0;
        ahead += a.stride;
      }
    }
    add_square<Pairs>(a, b, at, lanes, sums);
  }
  if (at < thin.depth) add_square<Pairs>(a, b, at, thin.depth - at, sums);
  for (int64_t token = 0; token < lesser(Tokens, thin.tokens); ++token) {
    if (thin.addend.data != nullptr)
      sums[token] += load(thin.addend.data + (token * thin.addend.stride) + first);
    store(thin.out.data + (token * thin.out.stride) + first, sums[token]);
  }
}
// NOLINTEND(*-avoid-c-arrays)

template <bool Pairs, int Tokens = lanes / 2>
void multiply_thin(const Thin& thin) {
  if (2 * thin.tokens <= Tokens) {
    if constexpr (Tokens > 1) multiply_thin<Pairs, Tokens / 2>(thin);
  } else {
    for (int64_t row = 0; row < thin.rows; row += lanes) multiply_band<Pairs, Tokens>(thin, row);
  }
}

}  // namespace rollmesh::kernels::cpu::ROLLMESH_VARIANT
