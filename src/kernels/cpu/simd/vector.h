#pragma once

#ifdef __x86_64__
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#include <cstring>
#include <limits>

#include "kernels/cpu/variant.h"

// The vector type of one variant, chosen by ROLLMESH_VARIANT, ROLLMESH_LANES and ROLLMESH_PAIRS.
//
// Code in this folder is compiled with instructions that the processor may lack. So it all lives in
// the variant's namespace, and calls nothing from outside that could be left out of line: the
// linker might keep that copy for everyone. A test checks the objects for this.
namespace rollmesh::kernels::cpu::ROLLMESH_VARIANT {

inline constexpr int64_t lanes = ROLLMESH_LANES;
inline constexpr float minus_infinity = -std::numeric_limits<float>::infinity();

using Vec [[gnu::vector_size(4 * lanes)]] = float;
using Ints [[gnu::vector_size(4 * lanes)]] = std::int32_t;
using Words [[gnu::vector_size(4 * lanes)]] = std::uint32_t;

constexpr int64_t lesser(int64_t a, int64_t b) { return a < b ? a : b; }

// Bits are copied, never computed on: the word may be a pair of bfloat16.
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

constexpr unsigned first_lanes(int64_t count) { return (1U << static_cast<unsigned>(count)) - 1; }

// These two touch only the first `count` floats.
inline Vec load(const float* from, int64_t count, float fill = 0) {
  if (count >= lanes) return load(from);
#if defined(__AVX512F__) && ROLLMESH_LANES == 16
  return _mm512_mask_loadu_ps(splat(fill), first_lanes(count), from);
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
  _mm512_mask_storeu_ps(to, first_lanes(count), vector);
#else
  for (int64_t lane = 0; lane < count; ++lane) to[lane] = vector[lane];
#endif
}

// Calls body(offset, count) for each vector. A tail is computed as a whole vector too, so a value's
// result does not depend on where it lies.
template <class Body>
[[gnu::always_inline]] inline void for_each_vector(int64_t size, const Body& body) {
  int64_t offset = 0;
  for (; offset + lanes <= size; offset += lanes) body(offset, lanes);
  if (offset < size) body(offset, size - offset);
}

// a * b + c. The compiler's own contraction is off, since it could differ between two loops.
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

// c plus the products of the high and then of the low bfloat16 halves of a and b.
inline Vec dot_add(Vec a, Vec b, Vec c) {
#if defined(__AVX512BF16__) && ROLLMESH_LANES == 16
  return _mm512_dpbf16_ps(c, __builtin_bit_cast(__m512bh, a), __builtin_bit_cast(__m512bh, b));
#else
  const auto high = [](Vec x) {
    return __builtin_bit_cast(Vec, __builtin_bit_cast(Words, x) & 0xffff0000U);
  };
  const auto low = [](Vec x) {
    return __builtin_bit_cast(Vec, __builtin_bit_cast(Words, x) << 16U);
  };
  return multiply_add(low(a), low(b), multiply_add(high(a), high(b), c));
#endif
}

// Keeps a sum in its register through an unrolled loop, where the compiler would move and spill it.
// NOLINTNEXTLINE(misc-const-correctness): written only in some variants.
[[gnu::always_inline]] inline void pin([[maybe_unused]] Vec& sum) {
#if (defined(__AVX512F__) && ROLLMESH_LANES == 16) || (defined(__FMA__) && ROLLMESH_LANES == 8)
  asm volatile("" : "+v"(sum));
#endif
}

inline Vec greater(Vec a, Vec b) { return a > b ? a : b; }

inline float sum_lanes(Vec vector) {
  float sum = 0;
  for (int64_t lane = 0; lane < lanes; ++lane) sum += vector[lane];
  return sum;
}

// Within 2 ulp for x <= 0. Exactly 1 at 0, exactly 0 below -87, and NaN for NaN.
inline Vec exp(Vec x) {
  // Adding 1.5 * 2^23 rounds to an integer, which is then in the low bits.
  const Vec rounder = splat(0x1.8p23F);
  const Vec shifted = multiply_add(x, splat(0x1.715476p0F), rounder);
  const Vec power = shifted - rounder;
  // ln 2 in two parts; the first is short enough for an exact product.
  Vec rest = multiply_add(power, splat(-0x1.62e4p-1F), x);
  rest = multiply_add(power, splat(-0x1.7f7d1cp-20F), rest);
  Vec series = splat(1.0F / 5040);
  series = multiply_add(series, rest, splat(1.0F / 720));
  series = multiply_add(series, rest, splat(1.0F / 120));
  series = multiply_add(series, rest, splat(1.0F / 24));
  series = multiply_add(series, rest, splat(1.0F / 6));
  series = multiply_add(series, rest, splat(1.0F / 2));
  series = multiply_add(series, rest, splat(1));
  series = multiply_add(series, rest, splat(1));
  const Vec scale = __builtin_bit_cast(Vec, (__builtin_bit_cast(Words, shifted) + 127U) << 23U);
  return x < splat(-87) ? Vec{} : series * scale;
}

}  // namespace rollmesh::kernels::cpu::ROLLMESH_VARIANT
