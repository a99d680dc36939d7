#pragma once

#include "control/worker.h"
#include "serve/protocol.h"

namespace rollmesh::serve {

// A stage's view of the router, on a worker. Every stage is a loop: it receives orders, works on
// its visits for a step, and ends each visit once, also when that is cancelled. The loop ends when
// `receive` throws.
class StageRuntime {
 public:
  // The workers of `team` all receive, and get the same orders.
  StageRuntime(control::Worker& worker, control::Command& command, comm::ProcessGroup team = {});

  // Sends the updates so far. A stage that is not `busy` sleeps, for at most a second.
  std::vector<ReplicaCommand> receive(bool is_busy);
  // This worker's part of a visit's input. It can be taken once.
  control::StoredResult take(int64_t visit);

  // Until then, a visit counts as waiting.
  void begin(int64_t visit);
  void report(int64_t visit, Json value);
  void have_consumed(int64_t visit);
  // This worker's part of a visit's output, which each must have kept before the visit is passed.
  void keep(int64_t visit, control::StoredResult output);
  void pass(int64_t visit, Json metadata, int64_t bytes);
  // Passes it on, or from the last stage sends it to the client.
  void finish(int64_t visit, Payload output);
  void end(int64_t visit, ReplicaUpdate::Kind kind, Json value = {});

  void set_pages(int64_t pages) { gauges_.pages = pages; }

 private:
  void flush(std::vector<at::Tensor> tensors = {});

  control::Worker& worker_;
  control::Command& command_;
  comm::ProcessGroup team_;
  std::vector<ReplicaUpdate> updates_;
  std::map<int64_t, Stopwatch> begun_;
  ReplicaStats gauges_;
  Stopwatch since_received_;
  Stopwatch since_flush_;
};

}  // namespace rollmesh::serve
