#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/ops/from_blob.h>

#include <memory>

#include "base/arena.h"

namespace rollmesh::comm {

// Allocates the host memory that messages are sent from and received into. A buffer returns to the
// pool when the last tensor that views it is destroyed, and it may outlive the BufferPool.
class BufferPool {
 public:
  [[nodiscard]] at::Tensor allocate(at::IntArrayRef shape, at::ScalarType dtype = at::kByte) const {
    const std::span<std::byte> block =
        arena_->allocate(c10::multiply_integers(shape) * at::elementSize(dtype));
    return at::from_blob(
        block.data(), shape, [arena = arena_, block](void*) { arena->deallocate(block); },
        at::dtype(dtype));
  }

  // Returns whether the transport can send or receive the tensor without a staging copy. The tensor
  // must be on the CPU, and either be contiguous or be a matrix whose contiguous rows are long
  // enough for scatter-gather I/O to pay off.
  static bool can_transfer_in_place(const at::Tensor& tensor) {
    constexpr int64_t min_row_length = 64;
    const bool has_long_rows =
        tensor.dim() == 2 && tensor.stride(1) == 1 && tensor.size(1) >= min_row_length;
    return tensor.device() == at::kCPU && (tensor.is_contiguous() || has_long_rows);
  }

  // Returns the tensor itself if it can be transferred in place, or else a contiguous host copy.
  [[nodiscard]] at::Tensor pack(const at::Tensor& tensor) const {
    if (can_transfer_in_place(tensor)) return tensor;
    return allocate(tensor.sizes(), tensor.scalar_type()).copy_(tensor);
  }

 private:
  std::shared_ptr<Arena> arena_ = std::make_shared<Arena>();
};

}  // namespace rollmesh::comm
