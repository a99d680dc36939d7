#pragma once

#include <optional>

#include "spec/model.h"
#include "spec/plan.h"

namespace rollmesh::plan {

// The parts of a call's placement that the user has chosen.
struct Pins {
  std::optional<std::vector<int64_t>> workers;
  std::optional<int64_t> tp;
  std::optional<int64_t> pp;
  std::optional<int64_t> micro_batch_tokens;
  std::optional<bool> recompute;
  std::optional<bool> shard_gradients;
  std::optional<bool> shard_weights;
  std::optional<bool> offload;
  std::optional<int64_t> cache_tokens;
  std::optional<int64_t> reuse_tokens;  // the most

  bool operator==(const Pins&) const = default;
};

// A call's mesh, dp, pp and tp. What is not pinned comes from `fallback`: its workers, and its pp
// and tp if none of the three is pinned. Throws InputError for what this model or pool cannot do.
// `model` is null for one that cannot be split.
spec::Placement choose_mesh(const spec::Model* model, int64_t workers, const std::string& call,
                            const Pins& pins, const spec::Placement& fallback);

}  // namespace rollmesh::plan
