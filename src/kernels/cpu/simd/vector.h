#pragma once

#ifdef __x86_64__
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#include <cstring>
#include <limits>

#include "kernels/cpu/variant.h"

// The vector types and primitives of one SIMD variant, which the macros ROLLMESH_VARIANT,
// ROLLMESH_LANES and ROLLMESH_PAIRS select.
//
// Code in this folder is compiled with instructions that the processor may lack. It must therefore
// stay in the variant's namespace, and call no outside inline function or template (such as
// std::min) that the compiler might emit out of line. The linker could keep that copy for the whole
// program. tests/cpp/kernels/check_symbols.sh checks the object files for this.
namespace rollmesh::kernels::cpu::ROLLMESH_VARIANT {

inline constexpr int64_t lanes = ROLLMESH_LANES;
inline constexpr float minus_infinity = -std::numeric_limits<float>::infinity();

using Vec [[gnu::vector_size(4 * lanes)]] = float;
using Ints [[gnu::vector_size(4 * lanes)]] = std::int32_t;
using Words [[gnu::vector_size(4 * lanes)]] = std::uint32_t;

constexpr int64_t scalar_min(int64_t a, int64_t b) { return a < b ? a : b; }

// Broadcasts `x` to every lane. It uses integer arithmetic to preserve the bits, since the word may
// be a bfloat16 pair.
inline Vec splat(float x) {
  return __builtin_bit_cast(Vec, Words{} + __builtin_bit_cast(std::uint32_t, x));
}

template <class V = Vec, class T>
V load(const T* from) {
  V vector;
  std::memcpy(&vector, from, sizeof vector);
  return vector;
}

template <class V, class T>
void store(T* to, V vector) {
  std::memcpy(to, &vector, sizeof vector);
}

constexpr unsigned first_lanes_mask(int64_t count) {
  return (1U << static_cast<unsigned>(count)) - 1;
}

// This `load` and the `store` below access only the first `count` floats in memory. The load sets
// the remaining lanes to `fill`.
inline Vec load(const float* from, int64_t count, float fill = 0) {
  if (count >= lanes) return load(from);
#if defined(__AVX512F__) && ROLLMESH_LANES == 16
  return _mm512_mask_loadu_ps(splat(fill), first_lanes_mask(count), from);
#else
  Vec vector = splat(fill);
  for (int64_t lane = 0; lane < count; ++lane) vector[lane] = from[lane];
  return vector;
#endif
}

inline void store(float* to, Vec vector, int64_t count) {
  if (count >= lanes) {
    store(to, vector);
    return;
  }
#if defined(__AVX512F__) && ROLLMESH_LANES == 16
  _mm512_mask_storeu_ps(to, first_lanes_mask(count), vector);
#else
  for (int64_t lane = 0; lane < count; ++lane) to[lane] = vector[lane];
#endif
}

// Calls body(offset, count) for each vector of `size` elements, where `count` is less than `lanes`
// only for the last. The tail goes through the same vector code as the rest, so an element's result
// does not depend on its offset.
template <class Body>
[[gnu::always_inline]] inline void for_each_vector(int64_t size, const Body& body) {
  int64_t offset = 0;
  for (; offset + lanes <= size; offset += lanes) body(offset, lanes);
  if (offset < size) body(offset, size - offset);
}

// Returns a * b + c, fused if the variant has FMA. Automatic contraction is off
// (-ffp-contract=off), because the compiler might fuse one loop and not another, and so change the
// rounding.
inline Vec multiply_add(Vec a, Vec b, Vec c) {
#if defined(__AVX512F__) && ROLLMESH_LANES == 16
  return _mm512_fmadd_ps(a, b, c);
#elif defined(__FMA__) && ROLLMESH_LANES == 8
  return _mm256_fmadd_ps(a, b, c);
#elif defined(__aarch64__) && ROLLMESH_LANES == 4
  return vfmaq_f32(c, a, b);
#else
  return (a * b) + c;
#endif
}

// These two widen one of the bfloat16 values in each lane.
inline Vec low_half(Vec pairs) {
  return __builtin_bit_cast(Vec, __builtin_bit_cast(Words, pairs) << 16U);
}
inline Vec high_half(Vec pairs) {
  return __builtin_bit_cast(Vec, __builtin_bit_cast(Words, pairs) & 0xffff0000U);
}

// Treats each lane of a and b as a bfloat16 pair, and adds to c the product of the high halves and
// then that of the low halves. The fallback emulates the instruction for tests.
inline Vec dot_add(Vec a, Vec b, Vec c) {
#if defined(__AVX512BF16__) && ROLLMESH_LANES == 16
  return _mm512_dpbf16_ps(c, __builtin_bit_cast(__m512bh, a), __builtin_bit_cast(__m512bh, b));
#else
  return multiply_add(low_half(a), low_half(b), multiply_add(high_half(a), high_half(b), c));
#endif
}

// Keeps an accumulator in a register throughout an unrolled loop, where the compiler would
// otherwise move it around and spill it.
// NOLINTNEXTLINE(misc-const-correctness): written only in some variants.
[[gnu::always_inline]] inline void keep_in_register([[maybe_unused]] Vec& sum) {
#if (defined(__AVX512F__) && ROLLMESH_LANES == 16) || (defined(__FMA__) && ROLLMESH_LANES == 8)
  asm volatile("" : "+v"(sum));
#endif
}

inline Vec vector_max(Vec a, Vec b) { return a > b ? a : b; }

inline float sum_lanes(Vec vector) {
  float sum = 0;
  for (int64_t lane = 0; lane < lanes; ++lane) sum += vector[lane];
  return sum;
}

// The exponential of each lane, accurate to 2 ulp for x <= 0. The result is exactly 1 at 0, exactly
// 0 below -87, and NaN for NaN.
inline Vec exp(Vec x) {
  // Splits x into power * ln 2 + rest. Adding 1.5 * 2^23 rounds x / ln 2 to an integer, and leaves
  // that integer in the low bits of `shifted`.
  const Vec rounder = splat(0x1.8p23F);
  const Vec shifted = multiply_add(x, splat(0x1.715476p0F), rounder);
  const Vec power = shifted - rounder;
  // ln 2 is subtracted in two parts. The first has so few bits that its product is exact.
  Vec rest = multiply_add(power, splat(-0x1.62e4p-1F), x);
  rest = multiply_add(power, splat(-0x1.7f7d1cp-20F), rest);
  // The Taylor series of exp(rest) up to degree 7, by Horner's rule.
  Vec series = splat(1.0F / 5040);
  series = multiply_add(series, rest, splat(1.0F / 720));
  series = multiply_add(series, rest, splat(1.0F / 120));
  series = multiply_add(series, rest, splat(1.0F / 24));
  series = multiply_add(series, rest, splat(1.0F / 6));
  series = multiply_add(series, rest, splat(1.0F / 2));
  series = multiply_add(series, rest, splat(1));
  series = multiply_add(series, rest, splat(1));
  // Builds 2^power by writing power + 127 into the exponent field of a float.
  const Vec scale = __builtin_bit_cast(Vec, (__builtin_bit_cast(Words, shifted) + 127U) << 23U);
  return x < splat(-87) ? Vec{} : series * scale;
}

}  // namespace rollmesh::kernels::cpu::ROLLMESH_VARIANT
