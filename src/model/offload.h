#pragma once

#include <map>
#include <optional>

#include "kernels/overflow.h"

namespace rollmesh::model {

using kernels::Tensor;

// Takes the memory from under tensors, and later gives it back. Their views stay valid throughout,
// but nothing may use them in between except through `readable`.
class Offload {
 public:
  enum class Content {
    changing,
    frozen,  // so it is copied out only once
    zeros,   // so it is not copied at all
  };

  explicit Offload(std::shared_ptr<const kernels::Kernels> kernels)
      : kernels_(std::move(kernels)) {}

  [[nodiscard]] static bool is_away(const Tensor& tensor) { return is_away(tensor.storage()); }

  // The whole of the memory that the tensor views, unless that is away already.
  void remove(const Tensor& tensor, Content content);
  void restore();

  // Each tensor itself, or its copy on the host while it is away.
  [[nodiscard]] std::vector<Tensor> readable(std::vector<Tensor> tensors) const;
  // To be called after such reading.
  void rest() const;

 private:
  static bool is_away(const c10::Storage& storage) {
    return storage.nbytes() > 0 && storage.data() == nullptr;
  }

  struct Entry {
    c10::Storage storage;
    std::optional<kernels::Overflow> copy;
  };

  std::shared_ptr<const kernels::Kernels> kernels_;
  std::map<const c10::StorageImpl*, Entry> entries_;
};

}  // namespace rollmesh::model
