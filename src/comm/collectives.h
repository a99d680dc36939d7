#pragma once

#include <ATen/ATen.h>

#include <functional>
#include <memory>
#include <vector>

#include "base/error.h"
#include "cluster/membership.h"

namespace c10d {
class Backend;
}

namespace rollmesh::comm {

using at::Tensor;

// A failure that most likely follows from another worker's.
class PeerError : public WorkerError {
 public:
  using WorkerError::WorkerError;
};

// Makes Gloo's or NCCL's backend, whose headers the torch wheel does not ship whole.
using MakeBackend = std::function<c10::intrusive_ptr<c10d::Backend>(cluster::StorePointer store,
                                                                    int64_t index, int64_t size)>;

// Collectives among the workers along one axis of a mesh. They must all start the same ones in the
// same order. Tensors must be contiguous, since c10d would silently write outside a view.
class Collectives {
 public:
  // Waits for an operation to end. Throws PeerError.
  using Wait = std::function<void()>;

  // Of one worker alone.
  Collectives() = default;
  // Meets the other `ranks` first, so that one who never comes is named.
  Collectives(const cluster::Membership& membership, const std::vector<int64_t>& ranks,
              const MakeBackend& make_backend);

  [[nodiscard]] int64_t index() const { return index_; }
  [[nodiscard]] int64_t size() const { return size_; }

  // In place, and the same bits on every worker.
  void sum(const Tensor& values) const;
  // `slice` becomes the sum of this worker's slice of everyone's `whole`.
  [[nodiscard]] Wait reduce_scatter(Tensor slice, Tensor whole) const;
  // Each worker's slice of `whole` is copied to the others.
  [[nodiscard]] Wait all_gather(Tensor whole) const;

 private:
  std::shared_ptr<c10d::Backend> backend_;
  int64_t index_ = 0;
  int64_t size_ = 1;
};

}  // namespace rollmesh::comm
