#pragma once

#include <optional>

#include "schema/model/model_spec.h"
#include "schema/parallel/placement.h"

namespace rollmesh::planner {

// The parts of a call's placement that the user has chosen.
struct PinnedSettings {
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

  bool operator==(const PinnedSettings&) const = default;
};

// The mesh that a call's pins give. The workers come from `fallback` unless they are pinned, and so
// do pp and tp if none of the three is pinned. `model` is null for a model that cannot be divided.
// Throws InputError for a mesh that the model or the job's workers do not allow.
schema::DeviceMesh choose_mesh(const schema::ModelSpec* model, int64_t workers,
                               const std::string& call, const PinnedSettings& pins,
                               const schema::DeviceMesh& fallback);

}  // namespace rollmesh::planner
