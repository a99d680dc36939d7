#pragma once

#include "kernels/cpu/simd/vector.h"

// Conversions between floats and quantised blocks. The loops are left to the compiler's vectoriser.
// Every operation in them is exact or correctly rounded, so all variants give the same bits.
namespace rollmesh::kernels::cpu::ROLLMESH_VARIANT {

[[gnu::always_inline]] inline std::int32_t magnitude_bits(float x) {
  return __builtin_bit_cast(std::int32_t, __builtin_bit_cast(std::uint32_t, x) & 0x7fffffffU);
}

// Comparing the bits makes NaN the largest magnitude, so a block with NaN gets a scale of NaN.
[[gnu::always_inline]] inline std::int32_t largest_magnitude_bits(const float* block) {
  std::int32_t largest = 0;
  for (int64_t at = 0; at < block_values; ++at) {
    const std::int32_t bits = magnitude_bits(block[at]);
    largest = bits > largest ? bits : largest;
  }
  return largest;
}

// NOLINTBEGIN(*-constant-array-index)
inline void quantize_int8(const float* __restrict x, int64_t blocks, std::int32_t weight_offset,
                          QuantizedBlock* __restrict to) {
  for (; blocks > 0; --blocks, x += block_values, ++to) {
    to->scale = __builtin_bit_cast(float, largest_magnitude_bits(x)) / 127;
    const float inverse = to->scale != 0 ? 1 / to->scale : 0;
    std::int32_t sum = 0;
    for (int64_t at = 0; at < block_values; ++at) {
      // Adding the float just below a half, and then truncating, rounds ties away from zero.
      const float steps = x[at] * inverse;
      const auto code = static_cast<std::int32_t>(steps + __builtin_copysignf(0.49999997F, steps));
      to->codes[at] = static_cast<std::uint8_t>(code);
      sum += static_cast<std::int8_t>(code);
    }
    to->correction = -weight_offset * sum;
  }
}

// The value of the largest magnitude gets code 0, which is one step further from zero than code 15.
inline void quantize_int4(const float* __restrict x, int64_t blocks,
                          QuantizedBlock* __restrict to) {
  constexpr int64_t half = block_values / 2;
  for (; blocks > 0; --blocks, x += block_values, ++to) {
    const std::int32_t largest = largest_magnitude_bits(x);
    const float* extreme = x;
    while (magnitude_bits(*extreme) != largest) ++extreme;
    to->scale = *extreme / -int4_offset;
    const float inverse = to->scale != 0 ? 1 / to->scale : 0;
    const auto encode = [&](float value) __attribute__((always_inline)) {
      const auto code = static_cast<std::int32_t>((value * inverse) + (int4_offset + 0.5F));
      return static_cast<std::uint32_t>(code < 15 ? code : 15);
    };
    for (int64_t at = 0; at < half; ++at)
      to->codes[at] = static_cast<std::uint8_t>(encode(x[at]) | (encode(x[at + half]) << 4U));
  }
}
// NOLINTEND(*-constant-array-index)

// A scale is often a subnormal float16. It is converted as an integer, since these threads flush
// subnormal floats to zero.
[[gnu::always_inline]] inline float widen_scale(Float16 half) {
  const std::uint32_t magnitude = half & 0x7fffU;
  const float tiny = static_cast<float>(static_cast<std::int32_t>(magnitude)) * 0x1p-24F;
  const std::uint32_t bias = magnitude >= 0x7c00U ? 224U << 23U : 112U << 23U;
  const std::uint32_t is_tiny = 0U - static_cast<std::uint32_t>(magnitude < 0x400U);
  const std::uint32_t bits = (__builtin_bit_cast(std::uint32_t, tiny) & is_tiny) |
                             (((magnitude << 13U) + bias) & ~is_tiny);
  return __builtin_bit_cast(float, bits | ((half & 0x8000U) << 16U));
}

// Widens the two scales in each lane. The instruction does not flush subnormal inputs.
[[gnu::always_inline]] inline void widen_scale_pairs(Words pairs, Vec& low, Vec& high) {
#if defined(__AVX512F__) && ROLLMESH_LANES == 16
  const auto widen = [](Words words) __attribute__((always_inline)) {
    using Halves [[gnu::vector_size(2 * lanes)]] = Float16;
    return _mm512_maskz_cvtph_ps(
        0xffff, __builtin_bit_cast(__m256i, __builtin_convertvector(words, Halves)));
  };
  low = widen(pairs);
  high = widen(pairs >> 16U);
#elif defined(__F16C__) && ROLLMESH_LANES == 8
  const __m256i packed = _mm256_packus_epi32(__builtin_bit_cast(__m256i, pairs & 0xffffU),
                                             __builtin_bit_cast(__m256i, pairs >> 16U));
  const __m256i sorted = _mm256_permute4x64_epi64(packed, 0xd8);
  low = _mm256_cvtph_ps(_mm256_castsi256_si128(sorted));
  high = _mm256_cvtph_ps(_mm256_extracti128_si256(sorted, 1));
#else
  for (int64_t lane = 0; lane < lanes; ++lane) {
    low[lane] = widen_scale(static_cast<Float16>(pairs[lane]));
    high[lane] = widen_scale(static_cast<Float16>(pairs[lane] >> 16U));
  }
#endif
}

inline void dequantize(const QuantizedMatrix& matrix, int64_t row, Range blocks,
                       float* __restrict to) {
  constexpr int64_t half = block_values / 2;
  const std::uint8_t* __restrict codes = matrix.codes.data + (row * matrix.codes.stride);
  const Float16* scales = matrix.scales.data + (row * matrix.scales.stride);
  for (int64_t block = blocks.first; block < blocks.first + blocks.size; ++block) {
    const float scale = widen_scale(scales[block]);
    if (matrix.is_int4) {
      for (int64_t at = 0; at < half; ++at) {
        const std::uint32_t pair = codes[(block * half) + at];
        to[at] = scale * static_cast<float>(static_cast<std::int32_t>(pair & 15U) - 8);
        to[at + half] = scale * static_cast<float>(static_cast<std::int32_t>(pair >> 4U) - 8);
      }
    } else {
      for (int64_t at = 0; at < block_values; ++at)
        to[at] = scale * static_cast<std::int8_t>(codes[(block * block_values) + at]);
    }
    to += block_values;
  }
}

}  // namespace rollmesh::kernels::cpu::ROLLMESH_VARIANT
