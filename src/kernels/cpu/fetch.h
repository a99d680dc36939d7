#pragma once

#include <cstdint>

namespace rollmesh::kernels::cpu {

inline constexpr std::int64_t line_floats = 16;  // in a cache line

enum class Cache { first = 3, second = 2 };

// Asks for a cache line ahead of its use. The second level keeps more of those in flight.
template <Cache Into = Cache::first>
[[gnu::always_inline]] inline void fetch(const void* address) {
  __builtin_prefetch(address, 0, static_cast<int>(Into));
  asm volatile("");  // g++ drops every call to a function that only prefetches
}

}  // namespace rollmesh::kernels::cpu
