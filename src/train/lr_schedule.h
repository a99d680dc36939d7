#pragma once

#include "base/integers.h"

namespace rollmesh::train {

enum class LrDecay { constant, linear, cosine };

// The learning rate warms up linearly to `peak` over `warmup_steps`. A linear or cosine decay then
// reaches `least_share` of the peak just after the last step.
struct LrSchedule {
  double peak = 0;
  LrDecay decay = LrDecay::constant;
  int64_t warmup_steps = 0;
  int64_t steps = 0;
  double least_share = 0;
  // Whether the warm-up's first step has a rate of 0, as in transformers. Otherwise its last step
  // has the peak, and no step has a rate of 0.
  bool starts_at_zero = false;
  // Whether each optimiser update is a step of the schedule, and none is made after the last one.
  // Otherwise all updates on one batch share a step.
  bool counts_updates = false;

  // Returns the learning rate of `step`, which counts from 1.
  [[nodiscard]] double rate(int64_t step) const;
};

}  // namespace rollmesh::train
