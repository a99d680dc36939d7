#include "kernels/copy.h"

#include <ATen/ops/index_select.h>

#ifdef __SSE2__
#include <emmintrin.h>
#endif

#include <cstring>

#include "kernels/cpu/parallel.h"

namespace rollmesh::kernels {

namespace {

using cpu::cache_line_bytes;

// A thread copies about this many bytes at a time.
constexpr int64_t task_bytes = int64_t{64} * 1024;

#ifdef __SSE2__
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

#endif

// The rows of a matrix on the host, as bytes.
struct ByteRows {
  explicit ByteRows(const Tensor& matrix)
      : data(static_cast<std::byte*>(matrix.data_ptr())),
        stride(matrix.stride(0) * matrix.element_size()),
        size(matrix.size(1) * matrix.element_size()) {}

  std::byte* operator[](int64_t row) const { return data + (row * stride); }
  [[nodiscard]] int64_t rows_per_task() const { return 1 + (task_bytes / (size + 1)); }

  std::byte* data;
  int64_t stride;
  int64_t size;
};

bool has_host_rows(const Tensor& matrix) { return matrix.is_cpu() && matrix.stride(1) == 1; }

}  // namespace

void copy_non_temporal(const Tensor& to, const Tensor& from) {
  TORCH_CHECK(to.dim() == 2 && to.sizes() == from.sizes() && to.dtype() == from.dtype());
#ifdef __SSE2__
  if (has_host_rows(to) && has_host_rows(from)) {
    const ByteRows targets(to);
    const ByteRows sources(from);
    cpu::parallel_for_blocks(to.size(0), targets.rows_per_task(), [&](Range rows) {
      for (int64_t row = rows.first; row < rows.end(); ++row)
        stream_bytes(targets[row], sources[row], targets.size);
      _mm_sfence();
    });
    return;
  }
#endif
  to.copy_(from);
}

void gather_rows(Tensor to, const Tensor& from, const Tensor& indices) {
  if (!has_host_rows(to) || !has_host_rows(from)) {
    at::index_select_out(to, from, 0, indices);
    return;
  }
  const ByteRows targets(to);
  const ByteRows sources(from);
  const Tensor wide_indices = indices.to(at::kLong);
  const auto chosen = wide_indices.accessor<int64_t, 1>();
  const int64_t count = from.size(0);
  cpu::parallel_for_blocks(to.size(0), targets.rows_per_task(), [&](Range rows) {
    for (int64_t row = rows.first; row < rows.end(); ++row) {
      TORCH_CHECK_INDEX(chosen[row] >= 0 && chosen[row] < count, "row out of range");
      std::memcpy(targets[row], sources[chosen[row]], targets.size);
    }
  });
}

}  // namespace rollmesh::kernels
