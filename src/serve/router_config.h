#pragma once

#include <string>
#include <vector>

#include "base/integers.h"
#include "base/stopwatch.h"

namespace rollmesh::serve {

struct StageConfig {
  std::string name;
  int64_t batch = 1;  // the requests that a replica works on at once
  int64_t ahead = 0;  // and those that it keeps ready, under central dispatch
  int64_t least = 1;  // replicas
  int64_t most = 1;
  bool resumes = false;  // a replayed request goes on from what has been reported of it
};

enum class DispatchPolicy {
  central,  // to the least loaded, and ahead of time, so that an input travels while others compute
  pull,     // to a replica only once it has a free place, so that a slow one holds nothing up
};

struct RouterConfig {
  std::vector<StageConfig> stages;
  DispatchPolicy dispatch = DispatchPolicy::central;
  int64_t queue = 0;         // the requests that may wait for the first stage
  int64_t buffer_bytes = 0;  // of a replica's inputs, and as many of its outputs
  int64_t replays = 0;       // of a request that gets no further
  Seconds request_timeout{};
  Seconds step_timeout{};      // a replica that is silent for longer is replaced
  Seconds transfer_timeout{};  // and so is the sender of a transfer that takes longer
  Seconds idle{};              // before a replica that is not needed is let go
};

}  // namespace rollmesh::serve
