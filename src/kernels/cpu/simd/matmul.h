#pragma once

#include "kernels/cpu/prefetch.h"
#include "kernels/cpu/simd/vector.h"

namespace rollmesh::kernels::cpu::ROLLMESH_VARIANT {

// The GEMM microkernel computes a tile of `tile_rows` rows by `tile_vectors` vectors of columns.
// Its accumulators fill three quarters of the registers: 12 of 16 on AVX2, 24 of 32 on AVX-512.
inline constexpr int tile_vectors = lanes == 16 ? 3 : 2;
inline constexpr int tile_rows = lanes == 16 ? 8 : 6;
// A tile that is one vector wide has eight rows, since it takes eight independent accumulators to
// hide the latency of two FMA units.
inline constexpr int narrow_tile_rows = 8;
// How far ahead the microkernel prefetches each row of `a`, in floats.
inline constexpr int64_t prefetch_distance = 96;
inline constexpr int64_t panel_width = tile_vectors * lanes;

// The operands and the size of one tile of the output.
struct Tile {
  MatrixView<const float> a;
  const float* b;
  MatrixView<float> c;
  int64_t rows;
  int64_t columns;
  int64_t next_offset;  // from each row of `a` to the one that the next tile reads
};

// NOLINTBEGIN(*-avoid-c-arrays): std::array drops a vector type's attributes.
// Adds the outer product for one value of k to the tile's accumulators. `at` is the offset of that
// k in each row of `a`. If `Pairs`, each word holds two bfloat16 values.
template <bool Pairs, int Height, int Width>
[[gnu::always_inline]] inline void accumulate_step(const float* const (&a)[Height], int64_t at,
                                                   const float* b, Vec (&sums)[Height * Width]) {
  Vec columns[Width];
#pragma GCC unroll 4
  for (int64_t v = 0; v < Width; ++v) columns[v] = load(b + (v * lanes));
#pragma GCC unroll 8
  for (int64_t row = 0; row < Height; ++row) {
    const Vec broadcast = splat(a[row][at]);
#pragma GCC unroll 4
    for (int64_t v = 0; v < Width; ++v) {
      Vec& sum = sums[(row * Width) + v];
      sum = Pairs ? dot_add(broadcast, columns[v], sum) : multiply_add(broadcast, columns[v], sum);
      keep_in_register(sum);
    }
  }
}

// Accumulates one cache line of each row of `a`, unrolled so that every load has a constant offset.
// Most cloud cores are one of two hardware threads, and on those every instruction spent on address
// arithmetic displaces a multiply-add.
template <bool Pairs, int Height, int Width>
[[gnu::always_inline]] inline void accumulate_cache_line(const float* (&a)[Height], const float*& b,
                                                         int64_t b_k_stride, int64_t ahead,
                                                         Vec (&sums)[Height * Width]) {
#pragma GCC unroll 16
  for (int64_t at = 0; at < cache_line_floats; ++at) {
    if (at < Height) prefetch(a[at] + ahead);
    accumulate_step<Pairs, Height, Width>(a, at, b, sums);
    b += b_k_stride;
    asm("" : "+r"(b));  // stops the compiler from keeping a separate pointer for each k
  }
#pragma GCC unroll 8
  for (const float*& row : a) {
    row += cache_line_floats;
    asm("" : "+r"(row));
  }
}

// The microkernel: computes a tile of `Height` rows by `Width` vectors over the whole depth.
template <bool Pairs, int Height, int Width>
[[gnu::noinline]] void multiply_tile(const MatmulArgs& args, const Tile& source) {
  // The tile is copied field by field. A wider load of fields that the caller has just written
  // would defeat store forwarding, and stall until the previous tile's stores reach the cache.
  const Tile tile = {.a = {source.a.data, source.a.stride},
                     .b = source.b,
                     .c = {source.c.data, source.c.stride},
                     .columns = source.columns};
  const auto for_each_accumulator = [&](const auto& body) __attribute__((always_inline)) {
#pragma GCC unroll 32
    for (int64_t cell = 0; cell < int64_t{Height} * Width; ++cell) {
      const int64_t column = cell % Width * lanes;
      const int64_t count = cell % Width == Width - 1 ? tile.columns - column : lanes;
      body(cell, tile.c.data + (cell / Width * tile.c.stride) + column, count);
    }
  };

  Vec sums[Height * Width] = {};
  if (args.mode == OutputMode::resume) {
    for_each_accumulator(
        [&](int64_t cell, const float* c, int64_t count) { sums[cell] = load(c, count); });
  } else {
    for_each_accumulator([](int64_t, const float* c, int64_t) { prefetch_for_write(c); });
  }

  const float* a[Height];
#pragma GCC unroll 8
  for (int64_t row = 0; row < Height; ++row) a[row] = tile.a.data + (row * tile.a.stride);
  const float* b = tile.b;
  int64_t remaining = args.depth;
  // Only tiles of nearly full height get the unrolled loop. Shorter ones are too rare to justify
  // its code size.
  if constexpr (Height + 1 >= tile_rows) {
    // Near the end of the rows, the prefetches continue at the start of the next tile's.
    const int64_t wrapped = prefetch_distance + source.next_offset - args.depth;
    for (; args.a_k_stride == 1 && remaining >= cache_line_floats; remaining -= cache_line_floats) {
      accumulate_cache_line<Pairs, Height, Width>(
          a, b, args.b_k_stride, remaining > prefetch_distance ? prefetch_distance : wrapped, sums);
    }
  }
  for (int64_t at = 0; remaining > 0; --remaining, at += args.a_k_stride, b += args.b_k_stride)
    accumulate_step<Pairs, Height, Width>(a, at, b, sums);

  if (args.mode == OutputMode::add) {
    for_each_accumulator(
        [&](int64_t cell, const float* c, int64_t count) { sums[cell] += load(c, count); });
  }
  for_each_accumulator([&](int64_t cell, float* c, int64_t count) { store(c, sums[cell], count); });
}
// NOLINTEND(*-avoid-c-arrays)

// Calls the microkernel that was instantiated for the tile's number of rows, at most `Height`.
template <bool Pairs, int Height, int Width>
[[gnu::always_inline]] inline void multiply_any_tile(const MatmulArgs& args, const Tile& tile) {
  if (tile.rows < Height) {
    if constexpr (Height > 1) multiply_any_tile<Pairs, Height - 1, Width>(args, tile);
  } else {
    multiply_tile<Pairs, Height, Width>(args, tile);
  }
}

template <bool Pairs>
void multiply_panels(const MatmulArgs& args) {
  const int64_t height = args.columns <= lanes ? narrow_tile_rows : tile_rows;
  const int64_t tiles = (args.rows + height - 1) / height;
  // If the rows of `a` are contiguous, the tiles are interleaved: tile i takes rows i, i + tiles,
  // and so on. Each row of a tile then follows the previous tile's row in memory, which gives the
  // hardware prefetcher a few long streams.
  const bool is_interleaved = args.a_k_stride == 1;
  const int64_t row_step = is_interleaved ? tiles : 1;
  const int64_t shortest = args.rows / tiles;
  const int64_t taller = args.rows % tiles;
  Prefetcher upcoming = args.upcoming;
  const int64_t lines_per_tile =
      upcoming.rows > 0
          ? upcoming.lines_per_call(tiles * ((args.columns + panel_width - 1) / panel_width))
          : 0;
  for (int64_t index = 0; index < tiles; ++index) {
    const int64_t row = is_interleaved ? index : index * height;
    const int64_t rows =
        is_interleaved ? shortest + (index < taller ? 1 : 0) : scalar_min(height, args.rows - row);
    const float* b = args.b;
    for (int64_t column = 0; column < args.columns;
         column += panel_width, b += args.b_panel_stride) {
      const Tile tile = {
          .a = {args.a + (row * args.a_row_stride), row_step * args.a_row_stride},
          .b = b,
          .c = {args.c.data + (row * args.c.stride) + column, row_step * args.c.stride},
          .rows = rows,
          .columns = scalar_min(panel_width, args.columns - column),
          .next_offset = column + panel_width < args.columns ? 0 : args.a_row_stride};
      upcoming.fetch(lines_per_tile);
      if (tile.columns > panel_width - lanes) {
        multiply_any_tile<Pairs, tile_rows, tile_vectors>(args, tile);
      } else if (tile.columns > lanes) {
        multiply_any_tile<Pairs, tile_rows, 2>(args, tile);
      } else {
        multiply_any_tile<Pairs, narrow_tile_rows, 1>(args, tile);
      }
    }
  }
}

template <bool Pairs>
void matmul(const MatmulArgs& args) {
  const int64_t panels = args.columns / panel_width;
  const int64_t rest = args.columns - (panels * panel_width);
  if (tile_rows >= narrow_tile_rows || panels == 0 || rest == 0 || rest > lanes) {
    multiply_panels<Pairs>(args);
    return;
  }
  // A last panel of one vector gets a pass of its own, in which its tiles can be taller.
  MatmulArgs part = args;
  part.columns -= rest;
  multiply_panels<Pairs>(part);
  part.b += panels * args.b_panel_stride;
  part.c.data += part.columns;
  part.columns = rest;
  part.upcoming.rows = 0;
  multiply_panels<Pairs>(part);
}

}  // namespace rollmesh::kernels::cpu::ROLLMESH_VARIANT
