#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/ops/from_blob.h>

#include <memory>

#include "base/arena.h"

namespace rollmesh::comm {

// Host memory that messages are packed and received into. A buffer belongs to the transport until
// its message is whole, then to the reader, and returns to the pool with the last tensor that views
// it.
class BufferPool {
 public:
  [[nodiscard]] at::Tensor allocate(at::IntArrayRef shape, at::ScalarType dtype = at::kByte) const {
    const std::span<std::byte> block =
        arena_->allocate(c10::multiply_integers(shape) * at::elementSize(dtype));
    return at::from_blob(
        block.data(), shape, [arena = arena_, block](void*) { arena->deallocate(block); },
        at::dtype(dtype));
  }

  // Whether the transport can read and write it where it is: in host memory, and in one run of
  // bytes or in rows that are long enough to be worth listing.
  static bool is_packed(const at::Tensor& tensor) {
    constexpr int64_t shortest_row = 64;
    const bool has_rows =
        tensor.dim() == 2 && tensor.stride(1) == 1 && tensor.size(1) >= shortest_row;
    return tensor.device() == at::kCPU && (tensor.is_contiguous() || has_rows);
  }

  // The tensor itself if so, or else a copy that is.
  [[nodiscard]] at::Tensor pack(const at::Tensor& tensor) const {
    if (is_packed(tensor)) return tensor;
    return allocate(tensor.sizes(), tensor.scalar_type()).copy_(tensor);
  }

 private:
  std::shared_ptr<Arena> arena_ = std::make_shared<Arena>();
};

}  // namespace rollmesh::comm
