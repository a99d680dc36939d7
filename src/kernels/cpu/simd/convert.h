#pragma once

#include <utility>

#include "kernels/cpu/prefetch.h"
#include "kernels/cpu/simd/vector.h"
#include "kernels/rounding_hash.h"

namespace rollmesh::kernels::cpu::ROLLMESH_VARIANT {

// One step of a transpose. `low` and `high` are two rows whose indices differ only in `Bit`. The
// step swaps that bit of the row index with the same bit of the lane index, and returns the new
// high row if `High`, or else the new low row. The shuffle takes one or two instructions.
template <std::size_t Bit, bool High, std::size_t... Lane>
[[gnu::always_inline]] inline Vec swap_index_bit(Vec low, Vec high,
                                                 std::index_sequence<Lane...> /*all*/) {
#ifdef __clang__
  return __builtin_shufflevector(
      low, high, ((Lane & ~Bit) + (High ? Bit : 0) + ((Lane & Bit) != 0 ? lanes : 0))...);
#else
  return __builtin_shuffle(
      low, high, Ints{((Lane & ~Bit) + (High ? Bit : 0) + ((Lane & Bit) != 0 ? lanes : 0))...});
#endif
}

// NOLINTBEGIN(*-avoid-c-arrays): std::array drops a vector type's attributes.
// Transposes a square of `lanes` vectors by swapping each bit of the row and lane indices in turn.
template <std::size_t Bit = 1>
[[gnu::always_inline]] inline void transpose_in_registers(Vec (&square)[lanes]) {
  constexpr auto all = std::make_index_sequence<lanes>();
#pragma GCC unroll 16
  for (std::size_t row = 0; row < lanes; ++row) {
    if ((row & Bit) != 0) continue;
    const Vec low = square[row];
    square[row] = swap_index_bit<Bit, false>(low, square[row + Bit], all);
    square[row + Bit] = swap_index_bit<Bit, true>(low, square[row + Bit], all);
  }
  if constexpr (2 * Bit < lanes) transpose_in_registers<2 * Bit>(square);
}

// Transposes a block of at most `lanes` rows and columns, and adds the optional addend.
[[gnu::always_inline]] inline void transpose_square(MatrixView<const float> from, int64_t rows,
                                                    int64_t columns, MatrixView<const float> addend,
                                                    MatrixView<float> to) {
  Vec square[lanes];
#pragma GCC unroll 16
  for (int64_t row = 0; row < lanes; ++row) {
    square[row] = row < rows ? load(from.data + (row * from.stride), columns) : Vec{};
  }
  transpose_in_registers(square);
#pragma GCC unroll 16
  for (int64_t column = 0; column < lanes; ++column) {
    if (column >= columns) break;
    if (addend.data != nullptr)
      square[column] += load(addend.data + (column * addend.stride), rows);
    store(to.data + (column * to.stride), square[column], rows);
  }
}

// Within each group of four lanes, interleaves the lower or the upper halves of `a` and `b`, `Unit`
// lanes at a time. That is one instruction.
template <std::size_t Unit, bool Upper, std::size_t... Lane>
[[gnu::always_inline]] inline Words interleave(Words a, Words b,
                                               std::index_sequence<Lane...> /*all*/) {
  constexpr auto source = [](std::size_t lane) {
    const std::size_t within = Unit == 1 ? lane % 4 / 2 : lane % 2;
    return (lane / 4 * 4) + (Upper ? 2 : 0) + within + ((lane & Unit) != 0 ? lanes : 0);
  };
#ifdef __clang__
  return __builtin_shufflevector(a, b, source(Lane)...);
#else
  return __builtin_shuffle(a, b, Words{source(Lane)...});
#endif
}

// Loads four words from every fourth row, starting at row `first`. Rows from `rows` on are zeros.
[[gnu::always_inline]] inline Words load_every_fourth_row(const char* from, int64_t stride,
                                                          int64_t first, int64_t rows) {
  using Quad [[gnu::vector_size(16)]] = long long;  // NOLINT(google-runtime-int): as in __m128i
  const auto quad = [&](int64_t index) __attribute__((always_inline)) {
    const int64_t row = first + (4 * index);
    return row < rows ? load<Quad>(from + (row * stride)) : Quad{};
  };
#if defined(__AVX512F__) && ROLLMESH_LANES == 16
  __m512i words = _mm512_inserti32x4(_mm512_zextsi128_si512(quad(0)), quad(1), 1);
  words = _mm512_inserti32x4(_mm512_inserti32x4(words, quad(2), 2), quad(3), 3);
  return __builtin_bit_cast(Words, words);
#elif defined(__AVX2__) && ROLLMESH_LANES == 8
  return __builtin_bit_cast(Words, _mm256_set_m128i(quad(1), quad(0)));
#else
  Quad quads[lanes / 4];
  for (int64_t index = 0; index < lanes / 4; ++index) quads[index] = quad(index);
  return load<Words>(&quads[0]);
#endif
}

// Reads the first four words of up to `lanes` rows that are `stride` bytes apart. Column i gets
// word i of each row, with a lane for each row. This takes a third of the shuffles of a whole
// square, because the loads move the words between the groups of four lanes.
[[gnu::always_inline]] inline void load_columns(const void* from, int64_t stride, int64_t rows,
                                                Words (&columns)[4]) {
  constexpr auto all = std::make_index_sequence<lanes>();
  Words loaded[4];
#pragma GCC unroll 4
  for (int64_t row = 0; row < 4; ++row)
    loaded[row] = load_every_fourth_row(static_cast<const char*>(from), stride, row, rows);
  const Words lower[] = {interleave<1, false>(loaded[0], loaded[1], all),
                         interleave<1, false>(loaded[2], loaded[3], all)};
  const Words upper[] = {interleave<1, true>(loaded[0], loaded[1], all),
                         interleave<1, true>(loaded[2], loaded[3], all)};
  columns[0] = interleave<2, false>(lower[0], lower[1], all);
  columns[1] = interleave<2, true>(lower[0], lower[1], all);
  columns[2] = interleave<2, false>(upper[0], upper[1], all);
  columns[3] = interleave<2, true>(upper[0], upper[1], all);
}
// NOLINTEND(*-avoid-c-arrays)

// The hardware prefetcher does not predict short rows that lie far apart, so such rows are
// prefetched into L2 this many rows ahead.
inline constexpr int64_t rows_ahead = 32;

[[gnu::always_inline]] inline void prefetch_row_ahead(MatrixView<const float> from, int64_t row,
                                                      int64_t columns) {
  for (int64_t at = 0; at < columns; at += cache_line_floats)
    prefetch<CacheLevel::l2>(from.data + ((row + rows_ahead) * from.stride) + at);
}

inline void transpose(MatrixView<const float> from, int64_t rows, int64_t columns,
                      MatrixView<const float> addend, MatrixView<float> to) {
  const auto transpose_at = [&](int64_t row, int64_t height, int64_t column,
                                int64_t width) __attribute__((always_inline)) {
    const float* added =
        addend.data != nullptr ? addend.data + (column * addend.stride) + row : nullptr;
    transpose_square({from.data + (row * from.stride) + column, from.stride}, height, width,
                     {added, addend.stride}, {to.data + (column * to.stride) + row, to.stride});
  };
  if (from.stride > 2 * columns && rows > rows_ahead) {
    for_each_vector(rows, [&](int64_t row, int64_t height) __attribute__((always_inline)) {
      for (int64_t next = row; next < scalar_min(row + height, rows - rows_ahead); ++next)
        prefetch_row_ahead(from, next, columns);
      for_each_vector(columns, [&](int64_t column, int64_t width) __attribute__((always_inline)) {
        transpose_at(row, height, column, width);
      });
    });
    return;
  }
  for_each_vector(columns, [&](int64_t column, int64_t width) __attribute__((always_inline)) {
    for_each_vector(rows, [&](int64_t row, int64_t height) __attribute__((always_inline)) {
      transpose_at(row, height, column, width);
    });
  });
}

inline void copy(MatrixView<const float> from, int64_t rows, int64_t columns,
                 MatrixView<float> to) {
  for (int64_t row = 0; row < rows; ++row) {
    prefetch_row_ahead(from, row, columns);
    for_each_vector(columns, [&](int64_t at, int64_t count) {
      store(to.data + (row * to.stride) + at, load(from.data + (row * from.stride) + at, count),
            count);
    });
  }
}

// Rounds the bits of a float, or of each lane, to the nearest bfloat16 with ties to even, as ATen
// does. The result is in the low half.
template <class Bits>
[[gnu::always_inline]] inline Bits round_bits(Bits bits) {
  return (bits & 0x7fffffffU) > 0x7f800000U ? Bits{} + 0x7fc0U
                                            : (bits + 0x7fffU + ((bits >> 16U) & 1U)) >> 16U;
}

inline void to_bfloat16(const float* from, int64_t size, Bfloat16* to) {
  for (int64_t at = 0; at < size; ++at)
    to[at] = round_bits(__builtin_bit_cast(std::uint32_t, from[at]));
}

// Rounds stochastically, with the same results as `copy_weights` in kernels/rounding.h.
inline void to_bfloat16_stochastic(const float* from, int64_t size, Bfloat16* to) {
  for (int64_t at = 0; at < size; ++at) {
    const auto bits = __builtin_bit_cast(std::uint32_t, from[at]);
    const bool is_nan = (bits & 0x7fffffffU) > 0x7f800000U;
    to[at] = is_nan ? 0x7fc0U : (bits + ((bits * rounding_hash_factor) >> 16U)) >> 16U;
  }
}

inline void to_float32(const Bfloat16* from, int64_t size, float* to) {
  for (int64_t at = 0; at < size; ++at) {
    to[at] = __builtin_bit_cast(float, std::uint32_t{from[at]} << 16U);
  }
}

// Loads `count` values as bfloat16, each in the low half of a lane.
[[gnu::always_inline]] inline Words load_halves(const float* from, int64_t count) {
  return round_bits(__builtin_bit_cast(Words, load(from, count)));
}

[[gnu::always_inline]] inline Words load_halves(const Bfloat16* from, int64_t count) {
  Words halves = {};
  if (count >= lanes) {
    using Halves [[gnu::vector_size(2 * lanes)]] = Bfloat16;
    halves = __builtin_convertvector(load<Halves>(from), Words);
  } else {
    for (int64_t lane = 0; lane < count; ++lane) halves[lane] = from[lane];
  }
  return halves;
}

template <class T>
void pair_rows(MatrixView<const T> from, int64_t rows, int64_t columns, MatrixView<float> to) {
  for (int64_t row = 0; row < rows; row += 2) {
    const T* low = from.data + (row * from.stride);
    for_each_vector(columns, [&](int64_t at, int64_t count) __attribute__((always_inline)) {
      prefetch<CacheLevel::l2>(low + (rows_ahead * from.stride) + at);
      prefetch<CacheLevel::l2>(low + ((rows_ahead + 1) * from.stride) + at);
      Words pairs = load_halves(low + at, count);
      if (row + 1 < rows) pairs |= load_halves(low + from.stride + at, count) << 16U;
      store(to.data + (row / 2 * to.stride) + at, __builtin_bit_cast(Vec, pairs), count);
    });
  }
}

}  // namespace rollmesh::kernels::cpu::ROLLMESH_VARIANT
