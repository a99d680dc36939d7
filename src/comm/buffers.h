#pragma once

#include <ATen/ATen.h>

#include <memory>

#include "base/arena.h"

namespace rollmesh::comm {

// Host memory that messages are received into. A buffer belongs to the transport until its message
// is whole, then to the reader, and returns to the pool with the last tensor that views it.
class Buffers {
 public:
  [[nodiscard]] at::Tensor take(int64_t bytes) const {
    const std::span<std::byte> block = arena_->take(bytes);
    return at::from_blob(
        block.data(), {bytes}, [arena = arena_, block](void*) { arena->give_back(block); },
        at::dtype(at::kByte));
  }

 private:
  std::shared_ptr<Arena> arena_ = std::make_shared<Arena>();
};

}  // namespace rollmesh::comm
