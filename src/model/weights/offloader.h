#pragma once

#include <map>
#include <optional>

#include "kernels/offload_buffer.h"

namespace rollmesh::model {

using kernels::Tensor;

// Frees the memory of tensors while they are not needed, and later restores it with its contents.
// The tensors and their views stay valid, but while offloaded they may only be read through
// `readable`.
class Offloader {
 public:
  // What a tensor holds, which decides whether offloading must copy it.
  enum class Content {
    changing,  // copied out at every offload
    frozen,    // copied out only the first time
    zeros,     // never copied, and restored as zeros
  };

  explicit Offloader(std::shared_ptr<const kernels::Kernels> kernels)
      : kernels_(std::move(kernels)) {}

  [[nodiscard]] static bool is_offloaded(const Tensor& tensor) {
    return is_offloaded(tensor.storage());
  }

  // Offloads the whole storage that the tensor views. This does nothing if it is already offloaded.
  void offload(const Tensor& tensor, Content content);
  // Restores every offloaded tensor.
  void restore();

  // Returns the tensors, with each offloaded one replaced by a view of its copy on the host. Throws
  // std::logic_error for a tensor that was offloaded as `zeros`.
  [[nodiscard]] std::vector<Tensor> readable(std::vector<Tensor> tensors) const;
  // Lets the operating system reclaim the RAM that reading the results of `readable` used.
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
