#pragma once

#include <optional>

#include "plan/memory.h"
#include "spec/plan.h"

namespace rollmesh::plan {

// The parts of a call's layout that the user has chosen.
struct Pins {
  std::optional<int64_t> micro_batch_tokens;
  std::optional<bool> recompute;
  std::optional<int64_t> cache_tokens;
};

// Lays `generate`, `reference` and `train` out on one worker, with the least arithmetic that fits.
// Throws InputError, with what would help, if nothing does.
spec::Plan fit(const spec::Model& model, const Workload& workload, const Device& device,
               const std::map<std::string, Pins>& pins);

}  // namespace rollmesh::plan
