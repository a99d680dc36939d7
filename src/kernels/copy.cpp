#include "kernels/copy.h"

#ifdef __SSE2__
#include <ATen/Parallel.h>
#include <ATen/TensorIterator.h>
#include <emmintrin.h>

#include <cstring>
#endif

namespace rollmesh::kernels {

#ifdef __SSE2__
namespace {

constexpr std::size_t cache_line_bytes = 64;

// Non-temporal stores are faster only for whole cache lines, so the unaligned head and the tail of
// the destination are copied with memcpy.
void stream_bytes(std::byte* to, const std::byte* from, std::size_t size) {
  std::size_t at = std::min(size, -reinterpret_cast<std::uintptr_t>(to) % cache_line_bytes);
  std::memcpy(to, from, at);
  for (const std::size_t end = at + ((size - at) / cache_line_bytes * cache_line_bytes); at < end;
       at += sizeof(__m128i)) {
    _mm_stream_si128(reinterpret_cast<__m128i*>(to + at),
                     _mm_loadu_si128(reinterpret_cast<const __m128i*>(from + at)));
  }
  std::memcpy(to + at, from + at, size - at);
}

std::byte* row_start(const Tensor& matrix, int64_t row) {
  return static_cast<std::byte*>(matrix.data_ptr()) +
         (row * matrix.stride(0) * matrix.element_size());
}

}  // namespace
#endif

void copy_non_temporal(const Tensor& to, const Tensor& from) {
  TORCH_CHECK(to.dim() == 2 && to.sizes() == from.sizes() && to.dtype() == from.dtype());
#ifdef __SSE2__
  if (to.is_cpu() && from.is_cpu() && to.stride(1) == 1 && from.stride(1) == 1) {
    const int64_t grain = 1 + (at::internal::GRAIN_SIZE / std::max<int64_t>(1, to.size(1)));
    at::parallel_for(0, to.size(0), grain, [&](int64_t first, int64_t end) {
      for (int64_t row = first; row < end; ++row) {
        stream_bytes(row_start(to, row), row_start(from, row), to.size(1) * to.element_size());
      }
      _mm_sfence();
    });
    return;
  }
#endif
  to.copy_(from);
}

}  // namespace rollmesh::kernels
