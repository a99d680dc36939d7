#pragma once

#include <map>
#include <optional>

#include "kernels/offload_buffer.h"

namespace rollmesh::model {

using kernels::Tensor;

// Takes the memory from under tensors, and later gives it back. Their views stay valid throughout,
// but nothing may use them in between except through `readable`.
class Offloader {
 public:
  enum class Content {
    changing,
    frozen,  // so it is copied out only once
    zeros,   // so it is not copied at all
  };

  explicit Offloader(std::shared_ptr<const kernels::Kernels> kernels)
      : kernels_(std::move(kernels)) {}

  [[nodiscard]] static bool is_offloaded(const Tensor& tensor) {
    return is_offloaded(tensor.storage());
  }

  // The whole of the memory that the tensor views, unless that is away already.
  void offload(const Tensor& tensor, Content content);
  void restore();

  // Each tensor itself, or its copy on the host while it is away.
  [[nodiscard]] std::vector<Tensor> readable(std::vector<Tensor> tensors) const;
  // To be called after such reading.
  void release_pages() const;

 private:
  static bool is_offloaded(const c10::Storage& storage) {
    return storage.nbytes() > 0 && storage.data() == nullptr;
  }

  struct Entry {
    c10::Storage storage;
    std::optional<kernels::OffloadBuffer> copy;
  };

  std::shared_ptr<const kernels::Kernels> kernels_;
  std::map<const c10::StorageImpl*, Entry> entries_;
};

}  // namespace rollmesh::model
