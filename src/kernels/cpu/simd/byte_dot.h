#pragma once

#include "kernels/cpu/simd/convert.h"

// Exact integer dot products of quantised blocks. Each lane is a row of the weights, and holds a
// word of four codes. A token's word of four inputs is the same in all lanes.
namespace rollmesh::kernels::cpu::ROLLMESH_VARIANT {

// The instructions that multiply bytes. In each lane, they take four unsigned bytes of `a` and four
// signed ones of `b`.
#if defined(__AVX512BW__) && ROLLMESH_LANES == 16
#define ROLLMESH_MULTIPLIES_BYTES 1
[[gnu::always_inline]] inline __m512i as_register(Words x) {
  return __builtin_bit_cast(__m512i, x);
}
// Each 16-bit half of the result is the sum of two neighbouring products.
[[gnu::always_inline]] inline Words pair_products(Words a, Words b) {
  return __builtin_bit_cast(Words, _mm512_maddubs_epi16(as_register(a), as_register(b)));
}
[[gnu::always_inline]] inline Words add_halves(Words sums) {
  return __builtin_bit_cast(Words, _mm512_madd_epi16(as_register(sums), _mm512_set1_epi16(1)));
}
// Negates the bytes of `x` whose bytes in `signs` are negative.
[[gnu::always_inline]] inline Words apply_signs(Words x, Words signs) {
  return __builtin_bit_cast(
      Words, _mm512_mask_sub_epi8(as_register(x), _mm512_movepi8_mask(as_register(signs)),
                                  _mm512_setzero_si512(), as_register(x)));
}
// This is assembly so that the variant need not be compiled a second time with VNNI switched on.
[[gnu::always_inline]] inline Words add_vnni_products(Words sums, Words a, Words b) {
  asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
  return sums;
}
#elif defined(__AVX2__) && ROLLMESH_LANES == 8
#define ROLLMESH_MULTIPLIES_BYTES 1
[[gnu::always_inline]] inline __m256i as_register(Words x) {
  return __builtin_bit_cast(__m256i, x);
}
[[gnu::always_inline]] inline Words pair_products(Words a, Words b) {
  return __builtin_bit_cast(Words, _mm256_maddubs_epi16(as_register(a), as_register(b)));
}
[[gnu::always_inline]] inline Words add_halves(Words sums) {
  return __builtin_bit_cast(Words, _mm256_madd_epi16(as_register(sums), _mm256_set1_epi16(1)));
}
[[gnu::always_inline]] inline Words apply_signs(Words x, Words signs) {
  return __builtin_bit_cast(Words, _mm256_sign_epi8(as_register(x), as_register(signs)));
}
[[gnu::always_inline]] inline Words add_vnni_products(Words sums, Words a, Words b) {
  asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(a), "x"(b));
  return sums;
}
#else
#define ROLLMESH_MULTIPLIES_BYTES 0
#endif

inline constexpr int64_t block_words = block_values / 4;

// Adds the 16-bit halves of each lane separately.
[[gnu::always_inline]] inline Words add_pairs(Words a, Words b) {
  using Halves [[gnu::vector_size(4 * lanes)]] = std::uint16_t;
  return __builtin_bit_cast(Words, __builtin_bit_cast(Halves, a) + __builtin_bit_cast(Halves, b));
}

// Stops the compiler from reordering the instructions that produce these values, which would spill
// registers.
// NOLINTNEXTLINE(misc-const-correctness): written only in some variants.
[[gnu::always_inline]] inline void keep_in_order([[maybe_unused]] Words& value) {
#if ROLLMESH_MULTIPLIES_BYTES
  asm volatile("" : "+v"(value));
#endif
}

// NOLINTBEGIN(*-avoid-c-arrays, *-constant-array-index): std::array drops a vector's attributes.
// A block's dot products: `unpack` the weights once, `add` each word of inputs, and then `finish`.
// `Shared` tells that the unpacked weights serve many tokens.
template <bool Int4, bool Vnni, bool Shared>
struct BlockDot {
  // Two products of 255 and 127 would not fit 16 bits. Without VNNI, int8 weights are therefore
  // multiplied by their magnitudes, and the inputs take their signs.
  static constexpr bool moves_signs = !Int4 && !Vnni && ROLLMESH_MULTIPLIES_BYTES != 0;
  // Flipping an input's bits is faster than negating it, but gives one less. Each sum must then
  // start from the magnitudes of the negative weights, which pays only for many tokens.
  static constexpr bool flips_bits = moves_signs && Shared;
  static constexpr int64_t code_bytes = Int4 ? block_values / 2 : block_values;

  // One word of weights in each lane: unsigned bytes, and then the signs if they move.
  struct Weights {
    Words parts[moves_signs ? 2 : 1];
  };

  // A block's codes as they are stored, with a vector for each word.
  struct Codes {
    Words quads[code_bytes / 16][4];
  };

  [[gnu::always_inline]] static Codes load_codes(MatrixView<const std::uint8_t> from,
                                                 int64_t rows) {
    Codes codes;  // NOLINT(*-member-init)
#pragma GCC unroll 2
    for (int64_t quad = 0; quad < code_bytes / 16; ++quad)
      load_columns(from.data + (16 * quad), from.stride, rows, codes.quads[quad]);
    return codes;
  }

  // Returns the weights that multiply one word of the block's inputs.
  [[gnu::always_inline]] static Weights unpack(const Codes& codes, int64_t word) {
    if constexpr (Int4) {
      return {(codes.quads[0][word % 4] >> (word < 4 ? 0U : 4U)) & 0x0f0f0f0fU};
    } else if constexpr (moves_signs) {
#if ROLLMESH_MULTIPLIES_BYTES
      const Words bytes = codes.quads[word / 4][word % 4];
      using Bytes [[gnu::vector_size(4 * lanes)]] = std::int8_t;
      const auto masks = __builtin_bit_cast(Words, __builtin_bit_cast(Bytes, bytes) < 0);
      return {{apply_signs(bytes, bytes), flips_bits ? masks : bytes}};
#endif
    } else {
      return {codes.quads[word / 4][word % 4] ^ 0x80808080U};
    }
  }

  // Returns what the sums of a block with these codes start from.
  [[gnu::always_inline]] static Words start([[maybe_unused]] const Codes& codes) {
#if ROLLMESH_MULTIPLIES_BYTES
    if constexpr (flips_bits) {
      Words sums = {};
#pragma GCC unroll 8
      for (int64_t word = 0; word < block_words; ++word) {
        const Weights weights = unpack(codes, word);
        sums = add_pairs(sums, pair_products(weights.parts[0], weights.parts[1]));
      }
      return -add_halves(sums);
    }
#endif
    return Words{};
  }

  // Adds the products of one word of inputs with `Count` vectors of weights. It multiplies for all
  // before it adds any, since AMD's cores then keep all four vector units busy.
  template <int Count>
  [[gnu::always_inline]] static void add(const Weights (&weights)[Count], Words x,
                                         Words (&sums)[Count]) {
#if ROLLMESH_MULTIPLIES_BYTES
    Words products[Count];
    const auto for_each = [&](Words(&results)[Count], const auto& step)
                              __attribute__((always_inline)) {
#pragma GCC unroll 2
                                for (int64_t v = 0; v < Count; ++v)
                                  keep_in_order(results[v] = step(v));
                              };
    if constexpr (Vnni) {
      for_each(sums, [&](int64_t v) { return add_vnni_products(sums[v], weights[v].parts[0], x); });
    } else if constexpr (Int4) {
      // 16 products of 15 and 127 fit 16 bits.
      for_each(products, [&](int64_t v) { return pair_products(weights[v].parts[0], x); });
      for_each(sums, [&](int64_t v) { return add_pairs(sums[v], products[v]); });
    } else {
      for_each(products, [&](int64_t v) {
        return flips_bits ? x ^ weights[v].parts[1] : apply_signs(x, weights[v].parts[1]);
      });
      for_each(products,
               [&](int64_t v) { return pair_products(weights[v].parts[0], products[v]); });
      for_each(products, [&](int64_t v) { return add_halves(products[v]); });
      for_each(sums, [&](int64_t v) { return sums[v] + products[v]; });
    }
#else
    for (int64_t v = 0; v < Count; ++v) {
      for (unsigned shift = 0; shift < 32; shift += 8) {
        const auto input = static_cast<std::int8_t>(x[0] >> shift);
        sums[v] += ((weights[v].parts[0] >> shift) & 0xffU) *
                   static_cast<std::uint32_t>(std::int32_t{input});
      }
    }
#endif
  }

  // Returns `total` plus the block's scaled dot products.
  [[gnu::always_inline]] static Vec finish(Words sums, Vec scales, const QuantizedBlock& input,
                                           Vec total) {
#if ROLLMESH_MULTIPLIES_BYTES
    if constexpr (Int4 && !Vnni) sums = add_halves(sums);
#endif
    if constexpr (!moves_signs) sums += static_cast<std::uint32_t>(input.correction);
    return multiply_add(__builtin_convertvector(__builtin_bit_cast(Ints, sums), Vec),
                        scales * splat(input.scale), total);
  }
};

[[gnu::always_inline]] inline Words broadcast_word(const QuantizedBlock& input, int64_t word) {
  return Words{} + load<std::uint32_t>(&input.codes[4 * word]);
}
// NOLINTEND(*-avoid-c-arrays, *-constant-array-index)

}  // namespace rollmesh::kernels::cpu::ROLLMESH_VARIANT
