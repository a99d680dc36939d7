#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "comm/buffer_pool.h"
#include "comm/peer_channel.h"

namespace c10d {
class Backend;
}

namespace rollmesh::comm {

// Makes Gloo's or NCCL's backend, whose headers the torch wheel does not ship whole.
using MakeBackend = std::function<c10::intrusive_ptr<c10d::Backend>(cluster::StorePointer store,
                                                                    int64_t index, int64_t size)>;
using Backend = std::shared_ptr<c10d::Backend>;

// Meets the other `ranks` first, so that one who never comes is named.
Backend open_backend(const cluster::Membership& membership, const std::vector<int64_t>& ranks,
                     const MakeBackend& make_backend);

// Collectives among the workers along one axis of a mesh. They must all start the same ones in the
// same order. Tensors must be contiguous, since c10d would silently write outside a view.
//
// With no backend, `sum` and `all_to_all` go as messages. On CPUs those are several times as quick
// as Gloo, and each value is summed in the workers' order wherever it lies in its tensor.
class ProcessGroup {
 public:
  // Waits for an operation to end. Throws PeerError.
  using Wait = std::function<void()>;

  // Of one worker alone.
  ProcessGroup() = default;
  ProcessGroup(PeerChannel& exchange, std::vector<int64_t> ranks, Backend backend);

  [[nodiscard]] int64_t rank() const { return rank_; }
  [[nodiscard]] int64_t size() const { return std::ssize(ranks_); }

  // Everyone's, in order.
  [[nodiscard]] std::vector<Json> all_gather_json(Json value) const;
  // The same bits on every worker. `values` must not be used again.
  [[nodiscard]] Tensor all_reduce(Tensor values) const {
    return all_reduce(std::vector{std::move(values)});
  }
  // The same of several terms from each. With no backend, all are added one by one, in order.
  [[nodiscard]] Tensor all_reduce(std::vector<Tensor> terms) const;
  // Gives each worker its entry, and returns what each gave this one, which has those `shapes`.
  [[nodiscard]] std::vector<Tensor> all_to_all(
      std::vector<Tensor> parts, const std::vector<std::vector<int64_t>>& shapes) const;

  // These need a backend.
  // `slice` becomes the sum of this worker's slice of everyone's `whole`, which is spoilt.
  [[nodiscard]] Wait reduce_scatter(Tensor slice, Tensor whole) const;
  // Each worker's slice of `whole` is copied to the others.
  [[nodiscard]] Wait all_gather(Tensor whole) const;

 private:
  [[nodiscard]] std::vector<Message> trade(std::vector<Message> messages) const;
  [[nodiscard]] c10d::Backend& backend() const;

  PeerChannel* exchange_ = nullptr;
  std::vector<int64_t> ranks_ = {0};
  int64_t rank_ = 0;
  Backend backend_;
  BufferPool buffers_;
};

}  // namespace rollmesh::comm
