#pragma once

#include "base/integers.h"

namespace rollmesh::train {

enum class Decay { constant, linear, cosine };

// The learning rate rises in equal steps to `peak` at step `warmup_steps`. Then it decays so as to
// reach 0 just after the last step. No step has a rate of 0.
struct Schedule {
  double peak = 0;
  Decay decay = Decay::constant;
  int64_t warmup_steps = 0;
  int64_t steps = 0;

  // Steps count from 1.
  [[nodiscard]] double rate(int64_t step) const;
};

}  // namespace rollmesh::train
