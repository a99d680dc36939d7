#pragma once

#include <algorithm>

#include "serve/router_config.h"

namespace rollmesh::serve {

// Decides how many replicas a stage should have. It scales up once more replicas have been needed
// for a full second, so it ignores short bursts. It scales down by one replica each time that fewer
// have been enough for `scale_down_delay`.
class Autoscaler {
 public:
  explicit Autoscaler(int64_t min_replicas) : target_(min_replicas) {}

  [[nodiscard]] int64_t target() const { return target_; }

  // `demand` counts the requests on the stage's replicas, and those queued that it could start now.
  void update(const StageConfig& stage, int64_t demand, Seconds scale_down_delay) {
    constexpr Seconds scale_up_delay{1};
    const int64_t needed =
        std::clamp(ceil_div(demand, stage.batch_size), stage.min_replicas, stage.max_replicas);
    if (since_enough_.elapsed() > scale_up_delay && needed > target_) target_ = needed;
    if (since_all_needed_.elapsed() > scale_down_delay && needed < target_) {
      --target_;
      since_all_needed_ = {};
    }
    if (needed <= target_) since_enough_ = {};
    if (needed >= target_) since_all_needed_ = {};
  }

 private:
  int64_t target_;
  Stopwatch since_enough_;      // since the target last covered the demand
  Stopwatch since_all_needed_;  // since every replica was last needed, or the last scale-down
};

}  // namespace rollmesh::serve
