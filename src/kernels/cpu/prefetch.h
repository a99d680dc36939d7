#pragma once

#include "base/integers.h"

namespace rollmesh::kernels::cpu {

inline constexpr int64_t cache_line_bytes = 64;
inline constexpr int64_t cache_line_floats = 16;

// The cache level to prefetch into. The values are the locality arguments of __builtin_prefetch.
enum class CacheLevel { l1 = 3, l2 = 2 };

// Prefetches the cache line at `address`. A core can have more prefetches in flight to L2 than to
// L1.
template <CacheLevel Level = CacheLevel::l1>
[[gnu::always_inline]] inline void prefetch(const void* address) {
  __builtin_prefetch(address, 0, static_cast<int>(Level));
  asm volatile("");  // without this, g++ removes calls to a function that only prefetches
}

// Prefetches a line that will be written, which another core's cache must give up first.
[[gnu::always_inline]] inline void prefetch_for_write(const void* address) {
  __builtin_prefetch(address, 1);
  asm volatile("");
}

// Walks over rows of memory that will be used next, and prefetches them a few lines at a
// time. Many prefetches at once would stall the core, since only a few can be in flight.
struct Prefetcher {
  const void* row = nullptr;
  int64_t stride = 0;  // in bytes
  int64_t row_bytes = 0;
  int64_t rows = 0;
  bool will_write = false;
  int64_t offset = 0;

  // One of `parts` equal parts of the rows.
  [[nodiscard]] Prefetcher part(int64_t parts, int64_t index) const {
    const Range own = split_evenly(rows, parts, index);
    return {static_cast<const char*>(row) + (own.first * stride), stride, row_bytes, own.size,
            will_write};
  }

  // The number of lines to give `fetch`, so that it has fetched all rows after that many calls.
  [[nodiscard, gnu::always_inline]] int64_t lines_per_call(int64_t calls) const {
    return ((rows * ((row_bytes + cache_line_bytes - 1) / cache_line_bytes)) + calls - 1) / calls;
  }

  [[gnu::always_inline]] void fetch(int64_t lines) {
    for (; lines > 0 && rows > 0; --lines) {
      const char* const line = static_cast<const char*>(row) + offset;
      will_write ? prefetch_for_write(line) : prefetch<CacheLevel::l2>(line);
      offset += cache_line_bytes;
      if (offset < row_bytes) continue;
      offset = 0;
      row = static_cast<const char*>(row) + stride;
      --rows;
    }
  }
};

}  // namespace rollmesh::kernels::cpu
