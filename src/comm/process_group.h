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

// Creates a Gloo or NCCL backend for rank `group_rank` of `size`. It is a callback, implemented in
// Python, because the torch wheel does not ship all the C++ headers of those backends.
using MakeBackend = std::function<c10::intrusive_ptr<c10d::Backend>(
    cluster::StorePointer store, int64_t group_rank, int64_t size)>;
using Backend = std::shared_ptr<c10d::Backend>;

// Creates the backend of the workers `ranks`, all of which must call this. It runs a barrier first,
// so that the error at a timeout names the worker that is missing.
Backend open_backend(const cluster::Membership& membership, const std::vector<int64_t>& ranks,
                     const MakeBackend& make_backend);

// Collectives among the workers along one axis of a mesh. All of them must call the same
// collectives in the same order. Tensors must be contiguous, because c10d would silently write
// outside a strided view.
//
// With no backend, `all_reduce` and `all_to_all` use point-to-point messages, which on CPUs is
// several times as fast as Gloo. With NCCL they never wait on the host or send a message, so a CUDA
// graph can capture them once they have run eagerly.
class ProcessGroup {
 public:
  // Blocks until an asynchronous collective has completed. Throws PeerError if it failed.
  using Wait = std::function<void()>;

  // Makes a group of a single worker, whose collectives need no communication.
  ProcessGroup() = default;
  // `ranks` are ranks in the job, and include this worker's. `backend` may be null.
  ProcessGroup(PeerChannel& channel, std::vector<int64_t> ranks, Backend backend);

  // Returns this worker's index within the group, not its rank in the job.
  [[nodiscard]] int64_t rank() const { return rank_; }
  [[nodiscard]] int64_t size() const { return std::ssize(ranks_); }

  // Sends `messages[i]` to rank i, and returns the message received from each rank.
  [[nodiscard]] std::vector<Message> exchange_messages(std::vector<Message> messages) const;
  // Returns every worker's `value`, in rank order.
  [[nodiscard]] std::vector<Json> all_gather_json(Json value) const;
  // Returns the bitwise OR of every worker's `flags`. It uses a few messages, and not the device.
  [[nodiscard]] std::uint64_t all_reduce_flags(std::uint64_t flags) const;
  // Returns the sum of `values` over the group, added in rank order. An element's sum thus has the
  // same bits on every worker, wherever the element lies in its tensor. `values` may be overwritten
  // or sent in place, so the caller must not use it again.
  [[nodiscard]] Tensor all_reduce(Tensor values) const {
    return all_reduce({std::move(values)}, std::vector<int64_t>(size(), 1));
  }
  // Returns the sum of all workers' `terms`, of which rank i has `counts[i]`. The terms are added
  // one at a time, by rank and then by index. A sequence of terms then has the same sum, bit for
  // bit, however it is split among the workers.
  [[nodiscard]] Tensor all_reduce(std::vector<Tensor> terms, std::vector<int64_t> counts) const;
  // Sends `parts[i]` to rank i, and returns the tensor received from each rank. `shapes[i]` is the
  // shape of the tensor that rank i sends to this worker.
  [[nodiscard]] std::vector<Tensor> all_to_all(
      std::vector<Tensor> parts, const std::vector<std::vector<int64_t>>& shapes) const;

  // Starts summing `whole` over the group, and writes this rank's slice of the sum to `slice`.
  // `whole` may be overwritten. A group of several workers needs a backend for this.
  [[nodiscard]] Wait reduce_scatter(Tensor slice, Tensor whole) const;
  // Starts an in-place all-gather: `whole` has one equal slice per rank, and each rank receives the
  // others' slices. A group of several workers needs a backend for this.
  [[nodiscard]] Wait all_gather(Tensor whole) const;

 private:
  [[nodiscard]] Message receive_from(int64_t peer) const;
  // These implement `all_reduce`. The first uses messages. In the second, every rank adds up all
  // the terms, which takes one collective. In the third, each rank adds up one slice of them, which
  // takes two but moves less.
  [[nodiscard]] Tensor add_messages(std::vector<Tensor> terms) const;
  [[nodiscard]] Tensor gather_and_add(const std::vector<Tensor>& terms,
                                      const std::vector<int64_t>& counts) const;
  [[nodiscard]] Tensor scatter_add_and_gather(const std::vector<Tensor>& terms,
                                              const std::vector<int64_t>& counts) const;
  [[nodiscard]] c10d::Backend& backend() const;

  PeerChannel* channel_ = nullptr;
  std::vector<int64_t> ranks_ = {0};
  int64_t rank_ = 0;
  Backend backend_;
  BufferPool buffers_;
};

}  // namespace rollmesh::comm
