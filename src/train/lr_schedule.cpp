#include "train/lr_schedule.h"

#include <cmath>
#include <numbers>

namespace rollmesh::train {

double LrSchedule::rate(int64_t step) const {
  if (step <= warmup_steps)
    return peak * static_cast<double>(step) / static_cast<double>(warmup_steps);
  if (decay == LrDecay::constant) return peak;
  const double done =
      static_cast<double>(step - 1 - warmup_steps) / static_cast<double>(steps - warmup_steps);
  return peak * (decay == LrDecay::linear ? 1 - done : (1 + std::cos(std::numbers::pi * done)) / 2);
}

}  // namespace rollmesh::train
