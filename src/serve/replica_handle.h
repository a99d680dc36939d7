#pragma once

#include "control/worker_group.h"
#include "serve/protocol.h"

namespace rollmesh::serve {

// The worker command that runs a stage, and the workers that have loaded that stage.
struct StageProgram {
  control::WorkerGroup group;
  std::string call;  // the name of the command's handler
  Json arguments = Json::object();
  // For each worker of one dp rank, the names of the input tensors that it must fetch. If this is
  // empty, every worker fetches all of them.
  std::vector<control::TensorNames> input_names = {};
};

// The router's handle to one replica of a stage, with the router's accounting for that replica.
//
// With ep, a replica has several data-parallel parts, which share the experts and so live and die
// together. Each assignment runs on one of those parts, which its `dp_rank` names.
class ReplicaHandle {
 public:
  // Starts the program on its workers. `is_last` says whether the stage is the pipeline's last.
  ReplicaHandle(StageProgram program, bool is_last);

  void send(const ReplicaCommand& command, std::vector<at::Tensor> tensors = {}) const;
  // Tells each worker to fetch its part of an assignment's input from the previous stage's workers.
  // Each worker's confirmation, or its error, arrives through `poll`.
  void fetch_input(int64_t assignment_id, int64_t dp_rank,
                   const std::vector<schema::ResultRef>& sources) const;
  // Returns a reference to the result with that id on each worker. A worker frees its result when
  // the last copy of its reference is destroyed.
  [[nodiscard]] std::vector<schema::ResultRef> make_result_refs(int64_t result_id,
                                                                int64_t dp_rank) const;
  // Returns the replica's next message, if there is one. Throws if the replica has failed.
  std::optional<control::Response> poll() { return future_.poll(); }
  // Removes the replica's workers from the pool. They exit, and new processes replace them.
  void evict();

  [[nodiscard]] const std::vector<int64_t>& ranks() const { return program_.group.mesh().ranks; }
  [[nodiscard]] std::vector<int64_t> ranks(int64_t dp_rank) const {
    return program_.group.mesh().replica(dp_rank).ranks;
  }
  [[nodiscard]] bool is_evicted() const { return is_evicted_; }

  // The router maintains the following fields.
  int64_t assignments = 0;                // open assignments on this replica
  int64_t input_bytes = 0;                // bytes reserved for inputs
  int64_t output_bytes = 0;               // bytes of outputs that wait for the next stage
  int64_t leases = 0;                     // live `BufferLease`s, for inputs and outputs
  int64_t newest_assignment = -1;         // the id of the latest assignment, or -1
  int64_t exclusive_assignment = -1;      // an assignment that must run alone, or -1
  bool is_draining = false;               // being scaled down, so it gets no new assignments
  std::vector<int64_t> dp_assignments;    // `assignments`, by dp rank
  std::map<int64_t, ReplicaStats> stats;  // by the worker that sent them
  Stopwatch since_last_update;

 private:
  StageProgram program_;
  control::Future future_;
  bool is_evicted_ = false;
};

// Reserves buffer space on a replica for one assignment's input or output. While the lease lives,
// its bytes count against the replica's limit, and the workers keep the tensors.
class BufferLease {
 public:
  // The counter that the lease is charged to: `input_bytes` or `output_bytes`.
  using ByteCounter = int64_t ReplicaHandle::*;

  BufferLease(std::shared_ptr<ReplicaHandle> replica, int64_t result_id, int64_t dp_rank,
              ByteCounter counter);
  BufferLease(const BufferLease&) = delete;
  BufferLease& operator=(const BufferLease&) = delete;
  ~BufferLease();

  void set_bytes(int64_t bytes);
  [[nodiscard]] int64_t bytes() const { return bytes_; }
  [[nodiscard]] const std::shared_ptr<ReplicaHandle>& replica() const { return replica_; }
  [[nodiscard]] const std::vector<schema::ResultRef>& result_refs() const { return result_refs_; }

 private:
  std::shared_ptr<ReplicaHandle> replica_;
  std::vector<schema::ResultRef> result_refs_;
  ByteCounter counter_;
  int64_t bytes_ = 0;
};

}  // namespace rollmesh::serve
