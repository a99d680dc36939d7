#pragma once

#include "control/result_store.h"

// The messages between the router and the replicas of a stage.
//
// A replica runs a single worker command for its whole life. Within that command it sends
// `ReplicaUpdate`s to the router, and receives `ReplicaCommand`s. Both refer to an assignment: one
// request's stay on one replica. A request gets a new assignment id at each stage and each replay.
namespace rollmesh::serve {

// A stage's input or output: JSON metadata and named tensors.
struct Payload {
  Json metadata = Json::object();
  control::TensorNames names;
  std::vector<at::Tensor> tensors;

  [[nodiscard]] int64_t bytes() const {
    int64_t total = 0;
    for (const at::Tensor& tensor : tensors) total += static_cast<int64_t>(tensor.nbytes());
    return total;
  }
};

// The ids under which each of a replica's workers keeps an assignment's input and output tensors in
// its result store.
constexpr int64_t input_result_id(int64_t assignment_id) { return 2 * assignment_id; }
constexpr int64_t output_result_id(int64_t assignment_id) { return (2 * assignment_id) + 1; }
constexpr int64_t assignment_of_result(int64_t result_id) { return result_id / 2; }

// Tells a replica to start an assignment, or to cancel one. Python stages read it as JSON.
struct ReplicaCommand {
  int64_t assignment_id = 0;
  bool cancels = false;
  Json metadata;               // the request's metadata, with what earlier stages have added
  Json reports;                // the request's reports so far, from stages that can resume
  control::TensorNames names;  // the attached tensors' names; only the first stage gets any
  int64_t dp_rank = 0;         // which data-parallel part of the replica starts the assignment
};
ROLLMESH_JSON(ReplicaCommand, assignment_id, cancels, metadata, reports, names, dp_rank)

// Tells the router about an assignment's progress.
struct ReplicaUpdate {
  enum class Kind {
    report,    // `value` is a partial result, such as a token, to stream to the client
    consumed,  // the input tensors have been used, so their buffer space is free
    // Each of the following ends the assignment.
    passed,     // `value` is metadata; the workers hold `bytes` of tensors for the next stage
    done,       // `value` is the final metadata; the tensors in `names` are attached
    refused,    // `value` says why the request is invalid
    failed,     // `value` says why the stage failed on the request
    cancelled,  // acknowledges a cancellation
  };

  int64_t assignment_id = 0;
  Kind kind = Kind::report;
  Json value;
  double seconds = 0;  // time from the assignment's first step to its end
  int64_t bytes = 0;
  control::TensorNames names;
};
ROLLMESH_JSON(ReplicaUpdate, assignment_id, kind, value, seconds, bytes, names)

// A replica's measurements, which each of its leaders (see `WorkerGroup`) sends with every batch of
// updates.
struct ReplicaStats {
  double busy_seconds = 0;  // the total time spent outside `StageRuntime::receive`
  int64_t results = 0;      // inputs and outputs that the worker holds or is fetching
  int64_t pages = 0;        // KV cache pages in use
};
ROLLMESH_JSON(ReplicaStats, busy_seconds, results, pages)

}  // namespace rollmesh::serve
