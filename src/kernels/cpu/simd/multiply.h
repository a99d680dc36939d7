#pragma once

#include "kernels/cpu/fetch.h"
#include "kernels/cpu/simd/vector.h"

namespace rollmesh::kernels::cpu::ROLLMESH_VARIANT {

// A tile's sums fill three quarters of the registers: 12 of AVX2's 16, 24 of AVX-512's 32.
inline constexpr int tile_vectors = lanes == 16 ? 3 : 2;
inline constexpr int tile_rows = lanes == 16 ? 8 : 6;
// With one vector of columns, it takes eight sums to hide the latency of two FMA units.
inline constexpr int narrow_tile_rows = 8;
// How far ahead of a tile its rows of `a` are fetched, in floats.
inline constexpr int64_t fetch_distance = 96;
inline constexpr int64_t panel = tile_vectors * lanes;

struct Tile {
  Rows<const float> a;
  const float* b;
  Rows<float> c;
  int64_t rows;
  int64_t columns;
};

// NOLINTBEGIN(*-avoid-c-arrays): std::array drops a vector type's attributes.
template <bool Pairs, int Height, int Width>
[[gnu::always_inline]] inline void add_step(const float* const (&a)[Height], int64_t at,
                                            const float* b, Vec (&sums)[Height * Width]) {
  Vec columns[Width];
#pragma GCC unroll 4
  for (int64_t v = 0; v < Width; ++v) columns[v] = load(b + (v * lanes));
#pragma GCC unroll 8
  for (int64_t row = 0; row < Height; ++row) {
    const Vec factor = splat(a[row][at]);
#pragma GCC unroll 4
    for (int64_t v = 0; v < Width; ++v) {
      Vec& sum = sums[(row * Width) + v];
      sum = Pairs ? dot_add(factor, columns[v], sum) : multiply_add(factor, columns[v], sum);
      pin(sum);
    }
  }
}

// A cache line of each row of `a`, at constant offsets. Most cloud cores are one of two hardware
// threads, and there every instruction spent on an address takes the place of a multiply-add.
template <bool Pairs, int Height, int Width>
[[gnu::always_inline]] inline void add_line(const float* (&a)[Height], const float*& b,
                                            int64_t b_step, Vec (&sums)[Height * Width]) {
#pragma GCC unroll 16
  for (int64_t at = 0; at < line_floats; ++at) {
    if (at < Height) fetch(a[at] + fetch_distance);
    add_step<Pairs, Height, Width>(a, at, b, sums);
    b += b_step;
    asm("" : "+r"(b));  // or the compiler keeps a register for each step
  }
#pragma GCC unroll 8
  for (const float*& row : a) {
    row += line_floats;
    asm("" : "+r"(row));
  }
}

template <bool Pairs, int Height, int Width>
[[gnu::noinline]] void multiply_tile(const Product& product, const Tile& place) {
  // Field by field: a wider read of what the caller has just written would wait for the last
  // tile's stores to reach the cache.
  const Tile tile = {.a = {place.a.data, place.a.stride},
                     .b = place.b,
                     .c = {place.c.data, place.c.stride},
                     .columns = place.columns};
  const auto each = [&](const auto& body) __attribute__((always_inline)) {
#pragma GCC unroll 32
    for (int64_t cell = 0; cell < int64_t{Height} * Width; ++cell) {
      const int64_t column = cell % Width * lanes;
      const int64_t count = cell % Width == Width - 1 ? tile.columns - column : lanes;
      body(cell, tile.c.data + (cell / Width * tile.c.stride) + column, count);
    }
  };

  Vec sums[Height * Width] = {};
  if (product.into == Into::resume) {
    each([&](int64_t cell, const float* c, int64_t count) { sums[cell] = load(c, count); });
  } else {
    each([](int64_t, const float* c, int64_t) { fetch(c); });
  }

  const float* a[Height];
#pragma GCC unroll 8
  for (int64_t row = 0; row < Height; ++row) a[row] = tile.a.data + (row * tile.a.stride);
  const float* b = tile.b;
  int64_t left = product.depth;
  // Shorter tiles are too rare to repay so much code.
  if constexpr (Height + 1 >= tile_rows) {
    for (; product.a_step == 1 && left >= line_floats; left -= line_floats)
      add_line<Pairs, Height, Width>(a, b, product.b_step, sums);
  }
  for (int64_t at = 0; left > 0; --left, at += product.a_step, b += product.b_step)
    add_step<Pairs, Height, Width>(a, at, b, sums);

  if (product.into == Into::add) {
    each([&](int64_t cell, const float* c, int64_t count) { sums[cell] += load(c, count); });
  }
  each([&](int64_t cell, float* c, int64_t count) { store(c, sums[cell], count); });
}
// NOLINTEND(*-avoid-c-arrays)

// Finds the instantiation for a tile at the edge of the product.
template <bool Pairs, int Height, int Width>
[[gnu::always_inline]] inline void multiply_any_tile(const Product& product, const Tile& tile) {
  if (tile.rows < Height) {
    if constexpr (Height > 1) multiply_any_tile<Pairs, Height - 1, Width>(product, tile);
  } else {
    multiply_tile<Pairs, Height, Width>(product, tile);
  }
}

template <bool Pairs>
void multiply(const Product& product) {
  const int64_t height = product.columns <= lanes ? narrow_tile_rows : tile_rows;
  const int64_t tiles = (product.rows + height - 1) / height;
  // Where `a` is read along its rows, a tile's rows lie far apart and the next tile takes their
  // successors. Memory then sees a few long streams, which the hardware fetches ahead of time.
  const bool is_spread = product.a_step == 1;
  const int64_t gap = is_spread ? tiles : 1;
  const int64_t shortest = product.rows / tiles;
  const int64_t taller = product.rows % tiles;
  for (int64_t index = 0; index < tiles; ++index) {
    const int64_t row = is_spread ? index : index * height;
    const int64_t rows =
        is_spread ? shortest + (index < taller ? 1 : 0) : lesser(height, product.rows - row);
    const float* b = product.b;
    for (int64_t column = 0; column < product.columns; column += panel, b += product.b_panel) {
      const Tile tile = {
          .a = {product.a + (row * product.a_row), gap * product.a_row},
          .b = b,
          .c = {product.c.data + (row * product.c.stride) + column, gap * product.c.stride},
          .rows = rows,
          .columns = lesser(panel, product.columns - column)};
      if (tile.columns > panel - lanes) {
        multiply_any_tile<Pairs, tile_rows, tile_vectors>(product, tile);
      } else if (tile.columns > lanes) {
        multiply_any_tile<Pairs, tile_rows, 2>(product, tile);
      } else {
        multiply_any_tile<Pairs, narrow_tile_rows, 1>(product, tile);
      }
    }
  }
}

}  // namespace rollmesh::kernels::cpu::ROLLMESH_VARIANT
