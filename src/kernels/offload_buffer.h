#pragma once

#include "kernels/kernels.h"

namespace rollmesh::kernels {

// Room for bytes outside a device's memory. For a GPU that is pinned host memory. For the CPU it is
// a nameless file in the temporary folder.
class OffloadBuffer {
 public:
  // Throws InputError if the disk has no room.
  OffloadBuffer(at::Device device, int64_t bytes);

  // On the host.
  [[nodiscard]] const Tensor& bytes() const { return bytes_; }
  // Lets the system take back the memory that reading or writing them used.
  void release_pages() const;

 private:
  bool is_file_;
  Tensor bytes_;
};

}  // namespace rollmesh::kernels
