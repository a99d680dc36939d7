#pragma once

#include "control/result_store.h"

// A replica runs one command for as long as it lives. The router's orders are that command's
// replies, and the replica's updates are its questions. A visit is one request's stay on one
// replica.
namespace rollmesh::serve {

// What goes into a stage and comes out of it.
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

// The ids of a visit's tensors, on each of the replica's workers.
constexpr int64_t input_of(int64_t visit) { return 2 * visit; }
constexpr int64_t output_of(int64_t visit) { return (2 * visit) + 1; }
constexpr int64_t visit_of(int64_t result) { return result / 2; }

struct ReplicaCommand {
  int64_t visit = 0;
  bool cancels = false;
  Json metadata;               // the request's, with what earlier stages have added
  Json reports;                // all that a stage which resumes has reported of the request
  control::TensorNames names;  // of the message's tensors, which only a first stage is sent
};
ROLLMESH_JSON(ReplicaCommand, visit, cancels, metadata, reports, names)

struct ReplicaUpdate {
  enum class Kind {
    report,    // any value, for the client
    consumed,  // its input's buffers are free
    // Each of the rest is a visit's last:
    passed,     // metadata; the workers keep `bytes` of tensors for the next stage
    done,       // metadata; the message has the tensors, if it has `names`
    refused,    // why the request is wrong
    failed,     // why the stage could not do it
    cancelled,  // nothing
  };

  int64_t visit = 0;
  Kind kind = Kind::report;
  Json value;
  double seconds = 0;  // since the visit's first step
  int64_t bytes = 0;
  control::TensorNames names;
};
ROLLMESH_JSON(ReplicaUpdate, visit, kind, value, seconds, bytes, names)

// What a replica's first worker measures of itself.
struct ReplicaStats {
  double busy_seconds = 0;
  int64_t results = 0;  // inputs and outputs that it holds or awaits
  int64_t pages = 0;    // of a KV cache
};
ROLLMESH_JSON(ReplicaStats, busy_seconds, results, pages)

}  // namespace rollmesh::serve
