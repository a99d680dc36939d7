#pragma once

#include <utility>

#include "kernels/cpu/fetch.h"
#include "kernels/cpu/simd/vector.h"
#include "kernels/rounding_hash.h"

namespace rollmesh::kernels::cpu::ROLLMESH_VARIANT {

// Of two rows that differ in one bit of their index, the low or the high one after that bit has
// changed places with the same bit of the lane. Each such shuffle is one or two instructions.
template <std::size_t Bit, bool High, std::size_t... Lane>
[[gnu::always_inline]] inline Vec trade(Vec low, Vec high, std::index_sequence<Lane...> /*all*/) {
#ifdef __clang__
  return __builtin_shufflevector(
      low, high, ((Lane & ~Bit) + (High ? Bit : 0) + ((Lane & Bit) != 0 ? lanes : 0))...);
#else
  return __builtin_shuffle(
      low, high, Ints{((Lane & ~Bit) + (High ? Bit : 0) + ((Lane & Bit) != 0 ? lanes : 0))...});
#endif
}

// NOLINTBEGIN(*-avoid-c-arrays): std::array drops a vector type's attributes.
template <std::size_t Bit = 1>
[[gnu::always_inline]] inline void turn(Vec (&square)[lanes]) {
  constexpr auto all = std::make_index_sequence<lanes>();
#pragma GCC unroll 16
  for (std::size_t row = 0; row < lanes; ++row) {
    if ((row & Bit) != 0) continue;
    const Vec low = square[row];
    square[row] = trade<Bit, false>(low, square[row + Bit], all);
    square[row + Bit] = trade<Bit, true>(low, square[row + Bit], all);
  }
  if constexpr (2 * Bit < lanes) turn<2 * Bit>(square);
}

// A square of at most `lanes` each way, in registers.
[[gnu::always_inline]] inline void transpose_square(Rows<const float> from, int64_t rows,
                                                    int64_t columns, Rows<const float> addend,
                                                    Rows<float> to) {
  Vec square[lanes];
#pragma GCC unroll 16
  for (int64_t row = 0; row < lanes; ++row) {
    square[row] = row < rows ? load(from.data + (row * from.stride), columns) : Vec{};
  }
  turn(square);
#pragma GCC unroll 16
  for (int64_t column = 0; column < lanes; ++column) {
    if (column >= columns) break;
    if (addend.data != nullptr)
      square[column] += load(addend.data + (column * addend.stride), rows);
    store(to.data + (column * to.stride), square[column], rows);
  }
}
// NOLINTEND(*-avoid-c-arrays)

// The hardware does not foresee short runs that lie far apart, so those are fetched into L2 this
// many rows ahead.
inline constexpr int64_t rows_ahead = 32;

[[gnu::always_inline]] inline void fetch_ahead(Rows<const float> from, int64_t row,
                                               int64_t columns) {
  for (int64_t at = 0; at < columns; at += line_floats)
    fetch<Cache::second>(from.data + ((row + rows_ahead) * from.stride) + at);
}

inline void transpose(Rows<const float> from, int64_t rows, int64_t columns,
                      Rows<const float> addend, Rows<float> to) {
  const auto move = [&](int64_t row, int64_t height, int64_t column,
                        int64_t width) __attribute__((always_inline)) {
    const float* added =
        addend.data != nullptr ? addend.data + (column * addend.stride) + row : nullptr;
    transpose_square({from.data + (row * from.stride) + column, from.stride}, height, width,
                     {added, addend.stride}, {to.data + (column * to.stride) + row, to.stride});
  };
  if (from.stride > 2 * columns && rows > rows_ahead) {
    for_each_vector(rows, [&](int64_t row, int64_t height) __attribute__((always_inline)) {
      for (int64_t next = row; next < lesser(row + height, rows - rows_ahead); ++next)
        fetch_ahead(from, next, columns);
      for_each_vector(columns, [&](int64_t column, int64_t width) __attribute__((always_inline)) {
        move(row, height, column, width);
      });
    });
    return;
  }
  for_each_vector(columns, [&](int64_t column, int64_t width) __attribute__((always_inline)) {
    for_each_vector(rows, [&](int64_t row, int64_t height)
                              __attribute__((always_inline)) { move(row, height, column, width); });
  });
}

inline void copy(Rows<const float> from, int64_t rows, int64_t columns, Rows<float> to) {
  for (int64_t row = 0; row < rows; ++row) {
    fetch_ahead(from, row, columns);
    for_each_vector(columns, [&](int64_t at, int64_t count) {
      store(to.data + (row * to.stride) + at, load(from.data + (row * from.stride) + at, count),
            count);
    });
  }
}

// To nearest, ties to even, as ATen rounds.
inline void narrow(const float* from, int64_t size, Bfloat16* to) {
  for (int64_t at = 0; at < size; ++at) {
    const auto bits = __builtin_bit_cast(std::uint32_t, from[at]);
    const bool is_nan = (bits & 0x7fffffffU) > 0x7f800000U;
    to[at] = is_nan ? 0x7fc0U : (bits + 0x7fffU + ((bits >> 16U) & 1U)) >> 16U;
  }
}

// Stochastically, as `copy_weights` rounds.
inline void narrow_weights(const float* from, int64_t size, Bfloat16* to) {
  for (int64_t at = 0; at < size; ++at) {
    const auto bits = __builtin_bit_cast(std::uint32_t, from[at]);
    const bool is_nan = (bits & 0x7fffffffU) > 0x7f800000U;
    to[at] = is_nan ? 0x7fc0U : (bits + ((bits * rounding_hash_factor) >> 16U)) >> 16U;
  }
}

inline void widen(const Bfloat16* from, int64_t size, float* to) {
  for (int64_t at = 0; at < size; ++at) {
    to[at] = __builtin_bit_cast(float, std::uint32_t{from[at]} << 16U);
  }
}

inline void interleave(const Bfloat16* low, const Bfloat16* high, int64_t size, float* to) {
  for (int64_t at = 0; at < size; ++at) {
    const std::uint32_t upper = high != nullptr ? high[at] : 0U;
    to[at] = __builtin_bit_cast(float, (upper << 16U) | low[at]);
  }
}

}  // namespace rollmesh::kernels::cpu::ROLLMESH_VARIANT
