#pragma once

#include "schema/parallel/flat_layout.h"

namespace rollmesh::planner {

using LayerFootprint = std::vector<schema::BlockFootprint>;  // one for each block

// Consecutive pipeline stages that have the same kinds and numbers of layer.
struct StageGroup {
  // The shard of the first stage's tp rank 0, which stands for every stage and rank of the group.
  schema::Shard shard;
  int64_t first = 0;                       // the index of the first stage
  int64_t count = 1;                       // the number of stages
  std::vector<int64_t> layer_counts = {};  // per stage, by `ShardedModel::layer_kinds`
  double weights = 0;                      // the parameter count of the base model's matrices
  double trained_weights = 0;              // equal to `weights`, or with LoRA the adapters' count
  // The parts of those two that are routed experts:
  double expert_weights = 0;
  double trained_expert_weights = 0;
};

// A model divided for one pp, tp and ep, as the footprints of its blocks. Models have many layers
// but few kinds of layer, so the planner prices each kind once.
struct ShardedModel {
  // Divides the layers among the stages as the engine does.
  ShardedModel(const schema::ModelSpec& spec, int64_t pp, int64_t tp, int64_t ep = 1)
      : ShardedModel(spec, schema::list_stage_shards(spec, pp, {0, tp}, {0, ep})) {}
  // Uses the given division. `shards` has the shard of tp rank 0 for each stage.
  ShardedModel(const schema::ModelSpec& spec, const std::vector<schema::Shard>& shards);

  [[nodiscard]] int64_t pp() const { return stages.back().first + 1; }

  schema::ModelSpec spec;
  int64_t head_outputs;  // on one tp rank
  std::vector<LayerFootprint> layer_kinds;
  std::vector<StageGroup> stages;
};

}  // namespace rollmesh::planner
