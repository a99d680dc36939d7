#pragma once

#include "schema/parallel/flat_layout.h"

namespace rollmesh::planner {

using LayerFootprint = std::vector<schema::BlockFootprint>;  // one for each block

// Consecutive pipeline stages that have the same kinds and numbers of layer.
struct StageGroup {
  schema::Shard shard;  // of the first stage's first tp rank, which stands for all the others
  int64_t first = 0;
  int64_t count = 1;
  std::vector<int64_t> layer_counts = {};  // for each of `ShardedModel::layer_kinds`
  // The shard's number of weights in matrices, and the number of those that train.
  double weights = 0;
  double trained_weights = 0;
};

// A model divided for one pp and tp, as the footprints of its blocks. Models have many layers but
// few kinds of layer, so the planner prices each kind once.
struct ShardedModel {
  // The engine's own stages.
  ShardedModel(const schema::ModelSpec& spec, int64_t pp, int64_t tp)
      : ShardedModel(spec, schema::list_stage_shards(spec, pp, {0, tp})) {}
  // `shards` has the first tp rank of each stage.
  ShardedModel(const schema::ModelSpec& spec, const std::vector<schema::Shard>& shards);

  [[nodiscard]] int64_t pp() const { return stages.back().first + 1; }

  schema::ModelSpec spec;
  int64_t head_outputs;  // on one tp rank
  std::vector<LayerFootprint> layer_kinds;
  std::vector<StageGroup> stages;
};

}  // namespace rollmesh::planner
