#pragma once

#include <cstdint>

namespace rollmesh::kernels::cpu {

inline constexpr std::int64_t cache_line_floats = 16;

// The cache level to prefetch into. The values are the locality arguments of __builtin_prefetch.
enum class CacheLevel { l1 = 3, l2 = 2 };

// Prefetches the cache line at `address`. A core can have more prefetches in flight to L2 than to
// L1.
template <CacheLevel Level = CacheLevel::l1>
[[gnu::always_inline]] inline void prefetch(const void* address) {
  __builtin_prefetch(address, 0, static_cast<int>(Level));
  asm volatile("");  // without this, g++ removes calls to a function that only prefetches
}

}  // namespace rollmesh::kernels::cpu
