#pragma once

#include <optional>

#include "plan/memory.h"
#include "spec/plan.h"

namespace rollmesh::plan {

// The parts of a call's layout that the user has chosen.
struct Pins {
  std::optional<std::vector<int64_t>> workers;
  std::optional<int64_t> micro_batch_tokens;
  std::optional<bool> recompute;
  std::optional<bool> shard_gradients;
  std::optional<int64_t> cache_tokens;
};

// Lays `generate`, `reference` and `train` out with a replica on each of their workers, and the
// least arithmetic and traffic that fit. Throws InputError, with what would help, if nothing does.
spec::Plan fit(const spec::Model& model, const Workload& workload, const Device& device,
               int64_t workers, std::map<std::string, Pins> pins);

}  // namespace rollmesh::plan
