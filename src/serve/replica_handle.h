#pragma once

#include "control/worker_group.h"
#include "serve/protocol.h"

namespace rollmesh::serve {

// How to run a stage on workers that have loaded it.
struct StageProgram {
  control::WorkerGroup group;
  std::string call;
  Json arguments = Json::object();
  // For each worker of the mesh, which of an input's tensors it needs. If empty, all.
  std::vector<control::TensorNames> wanted = {};
};

// The router's end of one replica.
class ReplicaHandle {
 public:
  ReplicaHandle(StageProgram program, bool is_last);

  void send(const ReplicaCommand& order, std::vector<at::Tensor> tensors = {}) const;
  // Each of its workers fetches its part of a visit's input, and says so.
  void gather(int64_t visit, const std::vector<schema::ResultRef>& sources) const;
  [[nodiscard]] std::vector<schema::ResultRef> hold(int64_t result) const;
  // Throws if the replica has failed.
  std::optional<control::Response> poll() { return command_.poll(); }
  // Ends its workers. New ones take their seats.
  void dismiss();

  [[nodiscard]] const std::vector<int64_t>& mesh() const { return program_.group.placement().mesh; }
  [[nodiscard]] bool is_gone() const { return is_gone_; }

  // The router's books:
  int64_t visits = 0;
  int64_t input_bytes = 0;   // reserved
  int64_t output_bytes = 0;  // that wait for the next stage
  int64_t lots = 0;          // of either
  int64_t newest_visit = -1;
  int64_t lone_visit = -1;  // one that must have no company
  bool is_draining = false;
  ReplicaStats gauges;
  Stopwatch silence;

 private:
  StageProgram program_;
  control::Future command_;
  bool is_gone_ = false;
};

// Tensors on a replica's workers, or room for them. They count against its buffers while this
// lives.
class BufferLease {
 public:
  using Account = int64_t ReplicaHandle::*;

  BufferLease(std::shared_ptr<ReplicaHandle> replica, int64_t result, Account account);
  BufferLease(const BufferLease&) = delete;
  BufferLease& operator=(const BufferLease&) = delete;
  ~BufferLease();

  void set_bytes(int64_t bytes);
  [[nodiscard]] int64_t bytes() const { return bytes_; }
  [[nodiscard]] const std::shared_ptr<ReplicaHandle>& replica() const { return replica_; }
  [[nodiscard]] const std::vector<schema::ResultRef>& handles() const { return handles_; }

 private:
  std::shared_ptr<ReplicaHandle> replica_;
  std::vector<schema::ResultRef> handles_;
  Account account_;
  int64_t bytes_ = 0;
};

}  // namespace rollmesh::serve
