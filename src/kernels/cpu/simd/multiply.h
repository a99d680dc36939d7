#pragma once

#include "kernels/cpu/simd/vector.h"

namespace rollmesh::kernels::cpu::ROLLMESH_VARIANT {

// A tile's sums fill three quarters of the registers: 12 of AVX2's 16, 24 of AVX-512's 32.
inline constexpr int tile_vectors = lanes == 16 ? 3 : 2;
inline constexpr int tile_rows = lanes == 16 ? 8 : 6;
// With one vector of columns, it takes eight sums to hide the latency of two FMA units.
inline constexpr int narrow_tile_rows = 8;
inline constexpr int64_t panel = tile_vectors * lanes;
inline constexpr int64_t steps_per_prefetch = 16;
inline constexpr int64_t line_bytes = 64;

// Spreads a Prefetch evenly over a product. All at once, it would stall on the memory bus.
class Prefetcher {
 public:
  Prefetcher(const Prefetch& next, int64_t visits)
      : next_(next),
        burst_(((next.rows * ((next.row_bytes / line_bytes) + 1)) / (visits + 1)) + 1) {}

  [[gnu::always_inline]] void visit() {
    for (int64_t line = 0; line < burst_ && next_.rows > 0; ++line) {
      __builtin_prefetch(next_.data + offset_, 0, 2);
      offset_ += line_bytes;
      if (offset_ >= next_.row_bytes) {
        offset_ = 0;
        next_.data += next_.stride;
        --next_.rows;
      }
    }
  }

 private:
  Prefetch next_;
  int64_t burst_;
  int64_t offset_ = 0;
};

struct Tile {
  const float* a;
  const float* b;
  float* c;
  int64_t rows;
  int64_t columns;
};

// NOLINTBEGIN(*-avoid-c-arrays): std::array drops a vector type's attributes.
template <bool Pairs, int Height, int Width>
[[gnu::noinline]] void multiply_tile(const Product& product, const Tile& tile,
                                     Prefetcher& prefetcher) {
  const int64_t a_row = product.a_row;
  const int64_t a_step = product.a_step;
  const int64_t b_step = product.b_step;
  const int64_t c_row = product.c.stride;
  const auto each = [&](const auto& body) [[gnu::always_inline]] {
#pragma GCC unroll 32
    for (int64_t cell = 0; cell < int64_t{Height} * Width; ++cell) {
      const int64_t column = cell % Width * lanes;
      const int64_t count = cell % Width == Width - 1 ? tile.columns - column : lanes;
      body(cell, tile.c + (cell / Width * c_row) + column, count);
    }
  };

  Vec sums[Height * Width] = {};
  if (product.into == Into::resume) {
    each([&](int64_t cell, const float* c, int64_t count) { sums[cell] = load(c, count); });
  } else {
    each([](int64_t, const float* c, int64_t) { __builtin_prefetch(c, 1); });
  }

  const float* a = tile.a;
  const float* b = tile.b;
  const auto step = [&]() [[gnu::always_inline]] {
    Vec columns[Width];
#pragma GCC unroll 4
    for (int64_t v = 0; v < Width; ++v) columns[v] = load(b + (v * lanes));
#pragma GCC unroll 8
    for (int64_t row = 0; row < Height; ++row) {
      const Vec factor = splat(a[row * a_row]);
#pragma GCC unroll 4
      for (int64_t v = 0; v < Width; ++v) {
        Vec& sum = sums[(row * Width) + v];
        sum = Pairs ? dot_add(factor, columns[v], sum) : multiply_add(factor, columns[v], sum);
      }
    }
    a += a_step;
    b += b_step;
  };
  for (int64_t left = product.depth; left > 0; left -= steps_per_prefetch) {
    prefetcher.visit();
#pragma GCC unroll 1
    for (int64_t steps = lesser(left, steps_per_prefetch); steps > 0; --steps) step();
  }

  if (product.into == Into::add) {
    each([&](int64_t cell, const float* c, int64_t count) { sums[cell] += load(c, count); });
  }
  each([&](int64_t cell, float* c, int64_t count) { store(c, sums[cell], count); });
}
// NOLINTEND(*-avoid-c-arrays)

// Finds the instantiation for a tile at the edge of the product.
template <bool Pairs, int Height, int Width>
[[gnu::always_inline]] inline void multiply_any_tile(const Product& product, const Tile& tile,
                                                     Prefetcher& prefetcher) {
  if (tile.rows < Height) {
    if constexpr (Height > 1)
      multiply_any_tile<Pairs, Height - 1, Width>(product, tile, prefetcher);
  } else {
    multiply_tile<Pairs, Height, Width>(product, tile, prefetcher);
  }
}

template <bool Pairs>
void multiply(const Product& product) {
  const int64_t height = product.columns <= lanes ? narrow_tile_rows : tile_rows;
  const int64_t tiles = (product.rows / height) * ((product.columns + panel - 1) / panel);
  Prefetcher prefetcher(product.next, tiles * (product.depth / steps_per_prefetch));
  for (int64_t row = 0; row < product.rows; row += height) {
    const float* b = product.b;
    for (int64_t column = 0; column < product.columns; column += panel, b += product.b_panel) {
      const Tile tile = {.a = product.a + (row * product.a_row),
                         .b = b,
                         .c = product.c.data + (row * product.c.stride) + column,
                         .rows = lesser(height, product.rows - row),
                         .columns = lesser(panel, product.columns - column)};
      if (tile.columns > panel - lanes) {
        multiply_any_tile<Pairs, tile_rows, tile_vectors>(product, tile, prefetcher);
      } else if (tile.columns > lanes) {
        multiply_any_tile<Pairs, tile_rows, 2>(product, tile, prefetcher);
      } else {
        multiply_any_tile<Pairs, narrow_tile_rows, 1>(product, tile, prefetcher);
      }
    }
  }
}

}  // namespace rollmesh::kernels::cpu::ROLLMESH_VARIANT
