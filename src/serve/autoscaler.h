#pragma once

#include <algorithm>

#include "serve/router_config.h"

namespace rollmesh::serve {

// How many replicas a stage should have. A burst is no reason for more, nor a lull for fewer.
class Autoscaler {
 public:
  explicit Autoscaler(int64_t least) : wanted_(least) {}

  [[nodiscard]] int64_t wanted() const { return wanted_; }

  // `demand` is the requests that the stage has, or could take now.
  void update(const StageConfig& stage, int64_t demand, Seconds idle) {
    constexpr Seconds burst{1};
    const int64_t needed = std::clamp(ceil_div(demand, stage.batch), stage.least, stage.most);
    if (since_enough_.elapsed() > burst && needed > wanted_) wanted_ = needed;
    if (since_all_needed_.elapsed() > idle && needed < wanted_) {
      --wanted_;
      since_all_needed_ = {};
    }
    if (needed <= wanted_) since_enough_ = {};
    if (needed >= wanted_) since_all_needed_ = {};
  }

 private:
  int64_t wanted_;
  Stopwatch since_enough_;
  Stopwatch since_all_needed_;
};

}  // namespace rollmesh::serve
