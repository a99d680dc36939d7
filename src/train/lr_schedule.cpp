#include "train/lr_schedule.h"

#include <cmath>
#include <numbers>

namespace rollmesh::train {

double LrSchedule::rate(int64_t step) const {
  if (step <= warmup_steps)
    return peak * real(starts_at_zero ? step - 1 : step) / real(warmup_steps);
  if (decay == LrDecay::constant) return peak;
  const double done = real(step - 1 - warmup_steps) / real(steps - warmup_steps);
  const double left =
      decay == LrDecay::linear ? 1 - done : (1 + std::cos(std::numbers::pi * done)) / 2;
  return peak * (least_share + ((1 - least_share) * left));
}

}  // namespace rollmesh::train
