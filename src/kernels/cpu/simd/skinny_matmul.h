#pragma once

#include "kernels/cpu/simd/convert.h"

// The matmul for very few tokens, as in decoding. `matmul` gives each token a SIMD lane, which
// would leave most lanes idle. Here each lane is a row of the weights instead, and the weights are
// transposed in registers as they are read. Each sum has the same order as in `matmul`, and so the
// same bits.
//
// A band is `lanes` rows of the weights, and a square is `lanes` words of each row of a band.
namespace rollmesh::kernels::cpu::ROLLMESH_VARIANT {

// What a 32-bit word of the weights holds, and how it is multiplied.
enum class Word {
  single,    // a float
  pair,      // two bfloat16 values, for the dot instruction
  bfloat16,  // two bfloat16 values, which are widened and multiplied one after the other
};

// While a square is computed, the same number of cache lines of the next bands is prefetched. The
// prefetches form a few sequential streams, because a single stream does not use all of a core's
// memory bandwidth.
inline constexpr int64_t square_lines = lanes * lanes / cache_line_floats;
inline constexpr int64_t prefetch_streams = scalar_min(4, square_lines);

// NOLINTBEGIN(*-avoid-c-arrays): std::array drops a vector type's attributes.
// Adds the products of word `at` of each row with each token's inputs.
template <Word Kind, int Tokens>
[[gnu::always_inline]] inline void accumulate_word(Vec weights, const float* const (&b)[Tokens],
                                                   int64_t at, Vec (&sums)[Tokens]) {
#pragma GCC unroll 8
  for (int64_t token = 0; token < Tokens; ++token) {
    Vec& sum = sums[token];
    if constexpr (Kind == Word::single) {
      sum = multiply_add(weights, splat(b[token][at]), sum);
    } else if constexpr (Kind == Word::pair) {
      sum = dot_add(weights, splat(b[token][at]), sum);
    } else {
      sum = multiply_add(low_half(weights), splat(b[token][2 * at]), sum);
      sum = multiply_add(high_half(weights), splat(b[token][(2 * at) + 1]), sum);
    }
  }
}

// Accumulates the `depth` words from `at`, at most `lanes` of them, for one band.
template <Word Kind, int Tokens>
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
    accumulate_word<Kind>(square[step], b, at + step, sums);
  }
}

// Accumulates a whole square of each of two bands, of which the second is `lag` words behind.
template <Word Kind, int Tokens>
[[gnu::always_inline]] inline void accumulate_two_squares(MatrixView<const float> a,
                                                          const float* const (&b)[Tokens],
                                                          int64_t at, int64_t lag,
                                                          Vec (&sums)[2][Tokens]) {
#pragma GCC unroll 2
  for (int64_t first = at; first < at + lanes; first += 4) {
    Words columns[2][4];
    load_columns(a.data + first, 4 * a.stride, lanes, columns[0]);
    load_columns(a.data + (lanes * a.stride) + first - lag, 4 * a.stride, lanes, columns[1]);
#pragma GCC unroll 8
    for (int64_t step = 0; step < 8; ++step) {
      const int64_t band = step % 2;
      accumulate_word<Kind>(__builtin_bit_cast(Vec, columns[band][step / 2]), b,
                            first + (step / 2) - (band * lag), sums[band]);
    }
  }
}

// Writes the outputs of the band that starts at row `first`.
template <int Tokens>
[[gnu::always_inline]] inline void store_band(const SkinnyMatmulArgs& args, int64_t first,
                                              const Vec (&sums)[Tokens]) {
#pragma GCC unroll 8
  for (int64_t token = 0; token < Tokens; ++token) {
    if (token >= args.tokens) break;
    Vec sum = sums[token];
    if (args.addend.data != nullptr)
      sum += load(args.addend.data + (token * args.addend.stride) + first);
    store(args.out.data + (token * args.out.stride) + first, sum);
  }
}

// Computes the outputs of the `Bands` bands that start at row `first`. If there are fewer than
// `Tokens` tokens, the spare accumulators repeat the last token and are discarded.
template <Word Kind, int Tokens, int Bands>
[[gnu::noinline]] void multiply_band(const SkinnyMatmulArgs& args, int64_t first) {
  const MatrixView<const float> a = {args.a.data + (first * args.a.stride), args.a.stride};
  const float* b[Tokens];
  for (int64_t token = 0; token < Tokens; ++token)
    b[token] = args.b.data + (scalar_min(token, args.tokens - 1) * args.b.stride);
  // A stream runs through whole rows, and continues where the previous block left it. Memory
  // delivers long streams faster than parts of rows.
  constexpr int64_t stream_rows = Bands * lanes / prefetch_streams;
  const int64_t row_words = args.words_before + args.depth + args.words_after;
  const int64_t distance = row_words > args.depth ? skinny_step_rows : Bands * lanes;
  const int64_t done = stream_rows * args.words_before;
  const float* prefetch_row =
      a.data - args.words_before + ((distance + (done / row_words)) * a.stride);
  const int64_t stream_gap = stream_rows * a.stride;
  int64_t prefetch_offset = done % row_words;
  const auto prefetch_squares = [&](int64_t squares) __attribute__((always_inline)) {
    for (int64_t line = 0; line < squares * square_lines; line += prefetch_streams) {
      for (int64_t stream = 0; stream < prefetch_streams; ++stream)
        prefetch<CacheLevel::l2>(prefetch_row + (stream * stream_gap) + prefetch_offset);
      prefetch_offset += cache_line_floats;
      if (prefetch_offset >= row_words) {
        prefetch_offset = 0;
        prefetch_row += a.stride;
      }
    }
  };
  for (int64_t token = 0; token < args.tokens; ++token)
    prefetch_for_write(args.out.data + (token * args.out.stride) + first);
  Vec sums[Bands][Tokens] = {};
  const auto accumulate = [&](int64_t band, int64_t at,
                              int64_t end) __attribute__((always_inline)) {
    const MatrixView<const float> rows = {a.data + (band * lanes * a.stride), a.stride};
    for (; at + lanes <= end; at += lanes) {
      prefetch_squares(1);
      accumulate_square<Kind>(rows, b, at, lanes, sums[band]);
    }
    if (at < end) accumulate_square<Kind>(rows, b, at, end - at, sums[band]);
  };
  if constexpr (Bands == 1) {
    accumulate(0, 0, args.depth);
  } else {
    // Rows that are a multiple of 4 KiB apart share a set of L1, which one band fills. The other
    // band must then keep clear of that set, and of the next ones, which the hardware prefetches.
    const bool shares_sets = a.stride % 1024 == 0 && args.depth >= 16 * cache_line_floats;
    const int64_t lag = shares_sets ? 4 * cache_line_floats : 0;
    int64_t at = lag;
    accumulate(0, 0, at);
    for (; at + lanes <= args.depth; at += lanes) {
      prefetch_squares(2);
      accumulate_two_squares<Kind>(a, b, at, lag, sums);
    }
    accumulate(0, at, args.depth);
    accumulate(1, at - lag, args.depth);
  }
#pragma GCC unroll 2
  for (int64_t band = 0; band < Bands; ++band) store_band(args, first + (band * lanes), sums[band]);
}
// NOLINTEND(*-avoid-c-arrays)

// Runs the instantiation for the smallest power of two that covers the number of tokens.
template <Word Kind, int Tokens = lanes / 2>
void skinny_matmul(const SkinnyMatmulArgs& args) {
  if (2 * args.tokens <= Tokens) {
    if constexpr (Tokens > 1) skinny_matmul<Kind, Tokens / 2>(args);
    return;
  }
  int64_t row = 0;
  // Each multiply-add of a sum waits for the one before, which a widened word does twice. One
  // band's sums alone would then not keep up with the memory.
  if constexpr (Kind == Word::bfloat16 && Tokens <= 2 && lanes <= 8) {
    for (; row + (2 * lanes) <= args.rows; row += 2 * lanes)
      multiply_band<Kind, Tokens, 2>(args, row);
  }
  for (; row < args.rows; row += lanes) multiply_band<Kind, Tokens, 1>(args, row);
}

}  // namespace rollmesh::kernels::cpu::ROLLMESH_VARIANT
