#pragma once

#include "base/integers.h"

namespace rollmesh::train {

enum class LrDecay { constant, linear, cosine };

// The learning rate rises in equal steps to `peak` at step `warmup_steps`. Then it decays so as to
// reach 0 just after the last step. No step has a rate of 0.
struct LrSchedule {
  double peak = 0;
  LrDecay decay = LrDecay::constant;
  int64_t warmup_steps = 0;
  int64_t steps = 0;

  // Steps count from 1.
  [[nodiscard]] double rate(int64_t step) const;
};

}  // namespace rollmesh::train
