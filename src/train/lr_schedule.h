#pragma once

#include "base/integers.h"

namespace rollmesh::train {

enum class LrDecay { constant, linear, cosine };

// The learning rate warms up linearly to `peak` at step `warmup_steps`. A linear or cosine decay
// then reaches 0 just after the last step, so no step has a rate of 0.
struct LrSchedule {
  double peak = 0;
  LrDecay decay = LrDecay::constant;
  int64_t warmup_steps = 0;
  int64_t steps = 0;

  // Returns the learning rate of `step`, which counts from 1.
  [[nodiscard]] double rate(int64_t step) const;
};

}  // namespace rollmesh::train
