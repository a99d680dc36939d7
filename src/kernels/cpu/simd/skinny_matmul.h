#pragma once

#include "kernels/cpu/simd/convert.h"

// The matmul for very few tokens, as in decoding. `matmul` gives each token a SIMD lane, which
// would leave most lanes idle. Here each lane is a row of the weights instead, and the weights are
// transposed in registers as they are read. Each sum has the same order as in `matmul`, and so the
// same bits.
//
// A band is `lanes` rows of the weights, and a square is `lanes` values of k of one band.
namespace rollmesh::kernels::cpu::ROLLMESH_VARIANT {

// While a square is computed, the same number of cache lines of the next band is prefetched. The
// prefetches form a few sequential streams, because a single stream does not use all of a core's
// memory bandwidth.
inline constexpr int64_t square_lines = lanes * lanes / cache_line_floats;
inline constexpr int64_t prefetch_streams = scalar_min(4, square_lines);

// NOLINTBEGIN(*-avoid-c-arrays): std::array drops a vector type's attributes.
// Accumulates the `depth` values of k from `at`, at most `lanes` of them, for one band.
template <bool Pairs, int Tokens>
[[gnu::always_inline]] inline void accumulate_square(MatrixView<const float> a,
                                                     const float* const (&b)[Tokens], int64_t at,
                                                     int64_t depth, Vec (&sums)[Tokens]) {
  Vec square[lanes];
#pragma GCC unroll 16
  for (int64_t row = 0; row < lanes; ++row)
    square[row] = load(a.data + (row * a.stride) + at, depth);
  transpose_in_registers(square);
#pragma GCC unroll 16
  for (int64_t step = 0; step < lanes; ++step) {
    if (step >= depth) break;
#pragma GCC unroll 8
    for (int64_t token = 0; token < Tokens; ++token) {
      const Vec broadcast = splat(b[token][at + step]);
      sums[token] = Pairs ? dot_add(square[step], broadcast, sums[token])
                          : multiply_add(square[step], broadcast, sums[token]);
    }
  }
}

// Computes the outputs of the band that starts at row `first`. If there are fewer than `Tokens`
// tokens, the spare accumulators repeat the last token and are discarded.
template <bool Pairs, int Tokens>
[[gnu::noinline]] void multiply_band(const SkinnyMatmulArgs& args, int64_t first) {
  const MatrixView<const float> a = {args.a.data + (first * args.a.stride), args.a.stride};
  const float* b[Tokens];
  for (int64_t token = 0; token < Tokens; ++token)
    b[token] = args.b.data + (scalar_min(token, args.tokens - 1) * args.b.stride);
  const float* prefetch_row = a.data + (lanes * a.stride);
  const int64_t stream_gap = lanes / prefetch_streams * a.stride;
  int64_t prefetch_offset = 0;
  Vec sums[Tokens] = {};
  int64_t at = 0;
  for (; at + lanes <= args.depth; at += lanes) {
    for (int64_t line = 0; line < square_lines; line += prefetch_streams) {
      for (int64_t stream = 0; stream < prefetch_streams; ++stream)
        prefetch<CacheLevel::l2>(prefetch_row + (stream * stream_gap) + prefetch_offset);
      prefetch_offset += cache_line_floats;
      if (prefetch_offset >= args.depth) {
        prefetch_offset = 0;
        prefetch_row += a.stride;
      }
    }
    accumulate_square<Pairs>(a, b, at, lanes, sums);
  }
  if (at < args.depth) accumulate_square<Pairs>(a, b, at, args.depth - at, sums);
  for (int64_t token = 0; token < scalar_min(Tokens, args.tokens); ++token) {
    if (args.addend.data != nullptr)
      sums[token] += load(args.addend.data + (token * args.addend.stride) + first);
    store(args.out.data + (token * args.out.stride) + first, sums[token]);
  }
}
// NOLINTEND(*-avoid-c-arrays)

// Runs the instantiation for the smallest power of two that covers the number of tokens.
template <bool Pairs, int Tokens = lanes / 2>
void skinny_matmul(const SkinnyMatmulArgs& args) {
  if (2 * args.tokens <= Tokens) {
    if constexpr (Tokens > 1) skinny_matmul<Pairs, Tokens / 2>(args);
  } else {
    for (int64_t row = 0; row < args.rows; row += lanes) multiply_band<Pairs, Tokens>(args, row);
  }
}

}  // namespace rollmesh::kernels::cpu::ROLLMESH_VARIANT
