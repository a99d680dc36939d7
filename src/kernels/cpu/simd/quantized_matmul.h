#pragma once

#include "kernels/cpu/simd/byte_dot.h"
#include "kernels/cpu/simd/quantize.h"

// The product of quantised weights with inputs that are rounded to int8 blocks.
//
// A block's dot product is an exact integer, and an output adds its blocks' scaled products in
// order. So it has the same bits in any batch, on either of the two paths, with or without VNNI.
//
// One or two tokens are bound by memory, so `stream_rows` multiplies the weights as it reads them.
// For more tokens, a piece of the weights is unpacked into the L1 cache once, and then serves them
// all. A piece is some blocks of a band, and a band is two vectors of rows.
namespace rollmesh::kernels::cpu::ROLLMESH_VARIANT {

// How far ahead of their use the streamed codes are prefetched, in bytes.
inline constexpr int64_t stream_distance = 512;
inline constexpr int band_vectors = 2;
inline constexpr int64_t band_rows = band_vectors * lanes;
inline constexpr int64_t max_piece_bytes = int64_t{20} * 1024;
// The scales of this many blocks are read from a row at once.
inline constexpr int64_t scale_group = 8;

// NOLINTBEGIN(*-avoid-c-arrays, *-constant-array-index): std::array drops a vector's attributes.
// Writes a vector of the scales of up to `lanes` rows for each block, `stride` vectors apart.
[[gnu::always_inline]] inline void widen_scales(MatrixView<const Float16> from, int64_t rows,
                                                int64_t blocks, Vec* to, int64_t stride) {
  if (blocks < scale_group) {
    for (int64_t block = 0; block < blocks; ++block) {
      Vec scales = {};
      for (int64_t row = 0; row < rows; ++row)
        scales[row] = widen_scale(from.data[(row * from.stride) + block]);
      to[block * stride] = scales;
    }
    return;
  }
  for (int64_t done = 0; done < blocks; done += scale_group) {
    // The last group overlaps the one before, so that nothing past the row is read.
    const int64_t first = scalar_min(done, blocks - scale_group);
    Words pairs[4];
    load_columns(from.data + first, 2 * from.stride, rows, pairs);
#pragma GCC unroll 4
    for (int64_t at = 0; at < 4; ++at) {
      Vec* const even = to + ((first + (2 * at)) * stride);
      widen_scale_pairs(pairs[at], even[0], even[stride]);
    }
  }
}

// Adds the products of some blocks with `Tokens` tokens' inputs to their totals.
template <class Dot, int Tokens>
[[gnu::always_inline]] inline void stream_blocks(MatrixView<const std::uint8_t> from,
                                                 const Vec* scales,
                                                 const QuantizedBlock* const (&x)[Tokens],
                                                 Range blocks, Vec (&totals)[Tokens]) {
  constexpr int64_t blocks_per_line = cache_line_bytes / Dot::code_bytes;
  for (int64_t block = 0; block < blocks.size; ++block, from.data += Dot::code_bytes) {
    // The lanes take turns, so that each gets one prefetch for each of its cache lines.
    const std::uint8_t* ahead =
        from.data + stream_distance + (block % blocks_per_line * from.stride);
#pragma GCC unroll 8
    for (int64_t lane = 0; lane < lanes; lane += blocks_per_line)
      prefetch<CacheLevel::l2>(ahead + (lane * from.stride));
    const typename Dot::Codes codes = Dot::load_codes(from, lanes);
    Words dots[Tokens][1] = {};
#pragma GCC unroll 8
    for (int64_t word = 0; word < block_words; ++word) {
      const typename Dot::Weights weights[] = {Dot::unpack(codes, word)};
#pragma GCC unroll 2
      for (int64_t token = 0; token < Tokens; ++token)
        Dot::add(weights, broadcast_word(x[token][blocks.first + block], word), dots[token]);
    }
#pragma GCC unroll 2
    for (int64_t token = 0; token < Tokens; ++token) {
      totals[token] =
          Dot::finish(dots[token][0], scales[block], x[token][blocks.first + block], totals[token]);
    }
  }
}

// Computes `run * lanes` rows from row `start`, for `Tokens` tokens. Each lane takes a run of
// consecutive rows, because several long streams use all of the memory's bandwidth.
template <class Dot, int Tokens>
[[gnu::noinline]] void stream_rows(const QuantizedMatmulArgs& args, int64_t start, int64_t run) {
  constexpr int64_t max_blocks = 64;
  const auto [codes, scales, is_int4] = args.weight;
  const QuantizedBlock* x[Tokens];
  for (int64_t token = 0; token < Tokens; ++token) x[token] = args.x.data + (token * args.x.stride);
  for (int64_t row = start; row < start + run; ++row) {
    Vec totals[Tokens] = {};
    const std::uint8_t* from = codes.data + ((args.rows.first + row) * codes.stride);
    for (int64_t first = 0; first < args.x.stride; first += max_blocks) {
      const int64_t blocks = scalar_min(max_blocks, args.x.stride - first);
      const Float16* halves = scales.data + ((args.rows.first + row) * scales.stride) + first;
      Vec widened[max_blocks];
      widen_scales({halves, run * scales.stride}, lanes, blocks, widened, 1);
      for (int64_t lane = 0; lane < lanes; ++lane) {
        for (int64_t at = 0; at < blocks; at += cache_line_bytes / 2)
          prefetch(halves + (lane * run * scales.stride) + max_blocks + at);
      }
      stream_blocks<Dot>({from + (first * Dot::code_bytes), run * codes.stride}, widened, x,
                         {first, blocks}, totals);
    }
    for (int64_t token = 0; token < Tokens; ++token) {
      const float* addend = args.addend.data;
      for (int64_t lane = 0, at = row; lane < lanes; ++lane, at += run) {
        args.out.data[(token * args.out.stride) + at] =
            addend != nullptr ? totals[token][lane] + addend[(token * args.addend.stride) + at]
                              : totals[token][lane];
      }
    }
  }
}

template <class Dot>
struct Piece {
  static constexpr int64_t max_blocks =
      max_piece_bytes /
      (band_vectors * ((block_words * sizeof(typename Dot::Weights)) + sizeof(Vec)));

  Dot::Weights words[max_blocks][block_words][band_vectors];
  Vec scales[max_blocks][band_vectors];
  Words starts[Dot::flips_bits ? max_blocks : 1][band_vectors];
  Range rows;  // counted from the product's first row
  Range blocks;
  Prefetcher next;
  int64_t lines_per_block;  // of `next`
};

template <class Dot>
[[gnu::noinline]] void unpack_piece(const QuantizedMatmulArgs& args, Piece<Dot>& piece) {
  const auto [codes, scales, is_int4] = args.weight;
  const Range blocks = piece.blocks;
  for_each_vector(piece.rows.size, [&](int64_t at, int64_t rows) __attribute__((always_inline)) {
    const int64_t row = args.rows.first + piece.rows.first + at;
    const int64_t v = at / lanes;
    const Float16* halves = scales.data + (row * scales.stride) + blocks.first;
    widen_scales({halves, scales.stride}, rows, blocks.size, &piece.scales[0][v], band_vectors);
    for (int64_t lane = 0; lane < lanes; ++lane)
      prefetch<CacheLevel::l2>(halves + ((band_rows + lane) * scales.stride) + blocks.size - 1);
    const std::uint8_t* from = codes.data + (row * codes.stride) + (blocks.first * Dot::code_bytes);
    for (int64_t block = 0; block < blocks.size; ++block, from += Dot::code_bytes) {
      const typename Dot::Codes loaded = Dot::load_codes({from, codes.stride}, rows);
#pragma GCC unroll 8
      for (int64_t word = 0; word < block_words; ++word)
        piece.words[block][word][v] = Dot::unpack(loaded, word);
      if constexpr (Dot::flips_bits) piece.starts[block][v] = Dot::start(loaded);
    }
  });
}

// Adds the products of one of a piece's blocks with `Tokens` tokens' inputs to their `totals`.
template <class Dot, int Tokens>
[[gnu::always_inline]] inline void multiply_block(const Piece<Dot>& piece, int64_t block,
                                                  MatrixView<const QuantizedBlock> x,
                                                  Vec (*totals)[band_vectors]) {
  Words dots[Tokens][band_vectors] = {};
  if constexpr (Dot::flips_bits) {
#pragma GCC unroll 8
    for (Words(&sums)[band_vectors] : dots) {
      for (int64_t v = 0; v < band_vectors; ++v) sums[v] = piece.starts[block][v];
    }
  }
#pragma GCC unroll 8
  for (int64_t word = 0; word < block_words; ++word) {
    const typename Dot::Weights weights[] = {piece.words[block][word][0],
                                             piece.words[block][word][1]};
#pragma GCC unroll 8
    for (int64_t token = 0; token < Tokens; ++token)
      Dot::add(weights, broadcast_word(x.data[token * x.stride], word), dots[token]);
  }
#pragma GCC unroll 8
  for (int64_t token = 0; token < Tokens; ++token) {
    for (int64_t v = 0; v < band_vectors; ++v) {
      totals[token][v] = Dot::finish(dots[token][v], piece.scales[block][v],
                                     x.data[token * x.stride], totals[token][v]);
    }
  }
}

// Adds a piece's products with `Tokens` tokens, from token `first`, to their `totals`. After a
// band's last piece, it writes the totals to the output.
template <class Dot, int Tokens>
[[gnu::noinline]] void multiply_piece(const QuantizedMatmulArgs& args, Piece<Dot>& piece,
                                      int64_t first, Vec (*__restrict totals)[band_vectors]) {
  const bool is_last = piece.blocks.first + piece.blocks.size == args.x.stride;
  float* const out = args.out.data + (first * args.out.stride) + piece.rows.first;
  const float* addend = args.addend.data;
  if (addend != nullptr) addend += (first * args.addend.stride) + piece.rows.first;
#pragma GCC unroll 8
  for (int64_t token = 0; token < Tokens; ++token) {
    if (piece.blocks.first == 0) totals[token][0] = totals[token][1] = Vec{};
    if (is_last) prefetch_for_write(out + (token * args.out.stride));
    if (is_last && addend != nullptr) prefetch(addend + (token * args.addend.stride));
  }
  const int64_t stride = args.x.stride;
  const QuantizedBlock* x = args.x.data + (first * stride) + piece.blocks.first;
  for (int64_t block = 0; block < piece.blocks.size; ++block, ++x) {
    piece.next.fetch(piece.lines_per_block);
    asm volatile("" : : "r"(totals) : "memory");  // keeps the totals out of the registers
    multiply_block<Dot, Tokens>(piece, block, {x, stride}, totals);
  }
  for (int64_t token = 0; is_last && token < Tokens; ++token) {
    for_each_vector(piece.rows.size, [&](int64_t at, int64_t count) __attribute__((always_inline)) {
      Vec total = totals[token][at / lanes];
      if (addend != nullptr) total += load(addend + (token * args.addend.stride) + at, count);
      store(out + (token * args.out.stride) + at, total, count);
    });
  }
}

// Takes the tokens from `first` in tiles of `Tokens`, and the rest in ever smaller tiles.
template <class Dot, int Tokens = lanes / 2>
void multiply_tokens(const QuantizedMatmulArgs& args, Piece<Dot>& piece, int64_t first,
                     Vec (*totals)[band_vectors]) {
  for (; first + Tokens <= args.tokens; first += Tokens)
    multiply_piece<Dot, Tokens>(args, piece, first, totals + first);
  if constexpr (Tokens > 1) multiply_tokens<Dot, Tokens / 2>(args, piece, first, totals);
}

// Computes the product's rows from row `first`.
template <class Dot>
[[gnu::noinline]] void multiply_bands(const QuantizedMatmulArgs& args, int64_t first) {
  const auto [codes, stride] = args.weight.codes;
  const int64_t blocks = args.x.stride;
  const int64_t pieces = (blocks + Piece<Dot>::max_blocks - 1) / Piece<Dot>::max_blocks;
  const int64_t piece_blocks = (blocks + pieces - 1) / pieces;
  const int64_t tiles = (args.tokens + (lanes / 2) - 1) / (lanes / 2);
  Piece<Dot> piece;  // NOLINT(*-member-init): lanes that are never written are never stored
  Vec totals[max_quantized_tokens][band_vectors];
  for (; first < args.rows.size; first += band_rows) {
    piece.rows = {first, scalar_min(band_rows, args.rows.size - first)};
    // The next band is prefetched in the order of its addresses, while this one is multiplied.
    piece.next = {codes + ((args.rows.first + first + band_rows) * stride), stride,
                  blocks * Dot::code_bytes, band_rows};
    piece.lines_per_block = piece.next.lines_per_call(tiles * blocks);
    for (int64_t block = 0; block < blocks; block += piece_blocks) {
      piece.blocks = {block, scalar_min(piece_blocks, blocks - block)};
      unpack_piece(args, piece);
      multiply_tokens<Dot>(args, piece, 0, totals);
    }
  }
}
// NOLINTEND(*-avoid-c-arrays, *-constant-array-index)

template <bool Int4, bool Vnni>
void multiply_rows(const QuantizedMatmulArgs& args) {
  using Dot = BlockDot<Int4, Vnni, false>;
  const auto stream = args.tokens == 1 ? stream_rows<Dot, 1> : stream_rows<Dot, 2>;
  int64_t done = 0;
  while (args.tokens <= 2 && done + lanes <= args.rows.size) {
    // With runs of odd length, fewer of the lanes' rows fall into the same set of L1.
    const int64_t longest = (args.rows.size - done) / lanes;
    const int64_t run = longest % 2 == 1 ? longest : longest - 1;
    stream(args, done, run);
    done += run * lanes;
  }
  multiply_bands<BlockDot<Int4, Vnni, true>>(args, done);
}

template <bool Vnni>
void quantized_matmul(const QuantizedMatmulArgs& args) {
  if (args.weight.is_int4) {
    multiply_rows<true, Vnni>(args);
  } else {
    multiply_rows<false, Vnni>(args);
  }
}

}  // namespace rollmesh::kernels::cpu::ROLLMESH_VARIANT
