#pragma once

#include "kernels/cpu/simd/vector.h"

namespace rollmesh::kernels::cpu::ROLLMESH_VARIANT {

using Quad [[gnu::vector_size(16)]] = float;

template <int... Lanes>
Quad shuffle(Quad a, Quad b) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, Lanes...);
#else
  using Order [[gnu::vector_size(16)]] = int;
  return __builtin_shuffle(a, b, Order{Lanes...});
#endif
}

template <bool Adds>
void transpose_with(Rows<const float> from, int64_t rows, int64_t columns, Rows<const float> addend,
                    Rows<float> to) {
  const auto put = [&]<class V>(int64_t row, int64_t column, V value) {
    if constexpr (Adds) value += load<V>(addend.data + (column * addend.stride) + row);
    store(to.data + (column * to.stride) + row, value);
  };
  const auto get = [&](int64_t row, int64_t column) {
    return from.data + (row * from.stride) + column;
  };
  const int64_t whole_rows = rows / 4 * 4;
  const int64_t whole_columns = columns / 4 * 4;
  for (int64_t column = 0; column < whole_columns; column += 4) {
    for (int64_t row = 0; row < whole_rows; row += 4) {
      const auto a = load<Quad>(get(row, column));
      const auto b = load<Quad>(get(row + 1, column));
      const auto c = load<Quad>(get(row + 2, column));
      const auto d = load<Quad>(get(row + 3, column));
      const Quad ab_low = shuffle<0, 4, 1, 5>(a, b);
      const Quad cd_low = shuffle<0, 4, 1, 5>(c, d);
      const Quad ab_high = shuffle<2, 6, 3, 7>(a, b);
      const Quad cd_high = shuffle<2, 6, 3, 7>(c, d);
      put(row, column, shuffle<0, 1, 4, 5>(ab_low, cd_low));
      put(row, column + 1, shuffle<2, 3, 6, 7>(ab_low, cd_low));
      put(row, column + 2, shuffle<0, 1, 4, 5>(ab_high, cd_high));
      put(row, column + 3, shuffle<2, 3, 6, 7>(ab_high, cd_high));
    }
  }
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t column = row < whole_rows ? whole_columns : 0; column < columns; ++column) {
      put(row, column, load<float>(get(row, column)));
    }
  }
}

inline void transpose(Rows<const float> from, int64_t rows, int64_t columns,
                      Rows<const float> addend, Rows<float> to) {
  (addend.data != nullptr ? transpose_with<true> : transpose_with<false>)(from, rows, columns,
                                                                          addend, to);
}

inline void copy(Rows<const float> from, int64_t rows, int64_t columns, Rows<float> to) {
  for (int64_t row = 0; row < rows; ++row) {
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
