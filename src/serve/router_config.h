#pragma once

#include <string>
#include <vector>

#include "base/integers.h"
#include "base/stopwatch.h"

namespace rollmesh::serve {

// The batching and scaling limits of one stage.
struct StageConfig {
  std::string name;
  int64_t batch_size = 1;  // requests that a replica works on at once
  int64_t prefetch = 0;    // further requests sent to a replica early, under central dispatch
  int64_t min_replicas = 1;
  int64_t max_replicas = 1;
  bool resumes = false;  // whether a replayed request continues from its earlier reports
};

// How the router chooses a replica for a request.
enum class DispatchPolicy {
  // The least loaded replica gets the request, up to `prefetch` requests ahead of its batch, so
  // that transfers overlap with computation.
  central,
  // Replicas take turns, and one gets a request only when its batch has room, so no request waits
  // behind a slow replica.
  pull,
};

// The pipeline's stages, in order, and the router's limits.
struct RouterConfig {
  std::vector<StageConfig> stages;
  DispatchPolicy dispatch = DispatchPolicy::central;
  int64_t max_queued = 0;    // requests that may wait for the first stage
  int64_t buffer_bytes = 0;  // each replica's limit for input tensors, and again for outputs
  int64_t max_replays = 0;   // failed attempts in a row that a request survives
  Seconds request_timeout{};
  Seconds step_timeout{};      // a replica that sends no update for this long is replaced
  Seconds transfer_timeout{};  // a replica that takes this long to hand over tensors is replaced
  Seconds scale_down_delay{};  // a replica that is not needed for this long is stopped
};

}  // namespace rollmesh::serve
