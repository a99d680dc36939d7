#pragma once

#include "control/worker.h"
#include "serve/protocol.h"

namespace rollmesh::serve {

// The worker-side interface through which a stage talks to the router. A stage is a loop that calls
// `receive` and then runs one step of its assignments. It must end each assignment exactly once,
// even a cancelled one. The loop stops when `receive` throws.
class StageRuntime {
 public:
  // Every worker of `group` must call `receive` together, and all get the same commands. So must
  // the workers of `replicas`, the replica's dp ranks, and each gets only its own assignments.
  StageRuntime(control::Worker& worker, control::Command& command, comm::ProcessGroup group = {},
               comm::ProcessGroup replicas = {});

  // Sends the pending updates to the router, and returns its new commands. Unless `is_busy`, this
  // waits up to a second for the first command.
  std::vector<ReplicaCommand> receive(bool is_busy);
  // Removes this worker's part of an assignment's input from the result store, and returns it.
  control::StoredResult take_input(int64_t assignment_id);

  // Marks the start of an assignment's computation. The time before the first call for an
  // assignment is reported as waiting.
  void mark_started(int64_t assignment_id);
  // Queues a partial result, such as a token, for the client.
  void report(int64_t assignment_id, Json value);
  // Tells the router that the assignment's input no longer takes buffer space.
  void release_input(int64_t assignment_id);
  // Stores this worker's part of an assignment's output. Every worker must do so before
  // `pass_to_next_stage`.
  void store_output(int64_t assignment_id, control::StoredResult output);
  // Ends an assignment whose stored output takes `bytes` on all workers together.
  void pass_to_next_stage(int64_t assignment_id, Json metadata, int64_t bytes);
  // Ends an assignment with the whole of its output, for a stage on a single worker. The output
  // goes to the next stage, or from the last stage to the client.
  void finish(int64_t assignment_id, Payload output);
  // Ends an assignment with the given kind of update, such as `failed` or `cancelled`.
  void end(int64_t assignment_id, ReplicaUpdate::Kind kind, Json value = {});

  void set_kv_pages(int64_t pages) { stats_.pages = pages; }

 private:
  void flush(std::vector<at::Tensor> tensors = {});

  control::Worker& worker_;
  control::Command& command_;
  comm::ProcessGroup group_;
  comm::ProcessGroup replicas_;
  std::vector<ReplicaUpdate> updates_;
  std::map<int64_t, Stopwatch> compute_timers_;
  ReplicaStats stats_;
  Stopwatch since_received_;
  Stopwatch since_flush_;
};

}  // namespace rollmesh::serve
