#pragma once

#include "control/worker.h"
#include "serve/protocol.h"

namespace rollmesh::serve {

// A stage's view of the router, on a worker. Every stage is a loop: it receives orders, works on
// its visits for a step, and ends each visit once, also when that is cancelled. The loop ends when
// `receive` throws.
class Station {
 public:
  // The workers of `team` all receive, and get the same orders.
  Station(control::Worker& worker, control::Request& command, comm::Collectives team = {});

  // Sends the updates so far. A stage that is not `busy` sleeps, for at most a second.
  std::vector<Order> receive(bool is_busy);
  // This worker's part of a visit's input. It can be taken once.
  control::Result take(int64_t visit);

  // Until then, a visit counts as waiting.
  void begin(int64_t visit);
  void report(int64_t visit, Json value);
  void have_consumed(int64_t visit);
  // This worker's part of a visit's output, which each must have kept before the visit is passed.
  void keep(int64_t visit, control::Result output);
  void pass(int64_t visit, Json metadata, int64_t bytes);
  // Passes it on, or from the last stage sends it to the client.
  void finish(int64_t visit, Bundle output);
  void end(int64_t visit, Update::Kind kind, Json value = {});

  void set_pages(int64_t pages) { gauges_.pages = pages; }

 private:
  void flush(std::vector<at::Tensor> tensors = {});

  control::Worker& worker_;
  control::Request& command_;
  comm::Collectives team_;
  std::vector<Update> updates_;
  std::map<int64_t, Stopwatch> begun_;
  Gauges gauges_;
  Stopwatch since_received_;
  Stopwatch since_flush_;
};

}  // namespace rollmesh::serve
