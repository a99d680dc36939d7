#include "planner/sharded_model.h"

#include <algorithm>

namespace rollmesh::planner {
namespace {

// Returns the index of the layer's footprint in `kinds`, after appending it if it is new.
std::size_t find_kind(std::vector<LayerFootprint>& kinds, const schema::LayerSpec& layer,
                      schema::Coordinate tp) {
  LayerFootprint footprint;
  for (const schema::BlockSpec& block : layer.blocks) footprint.push_back(block.footprint(tp));
  const std::size_t index = std::ranges::find(kinds, footprint) - kinds.begin();
  if (index == kinds.size()) kinds.push_back(std::move(footprint));
  return index;
}

void count_weights(const ShardedModel& model, StageGroup& stage) {
  const schema::ModelSpec& spec = model.spec;
  int64_t table_rows = stage.shard.has_head && !spec.is_tied() ? model.head_outputs : 0;
  if (stage.shard.has_embedding) table_rows += spec.vocabulary_dim().values(stage.shard.tp).size;
  int64_t weights = table_rows * spec.hidden();
  int64_t adapter_weights = 0;
  for (std::size_t kind = 0; kind < model.layer_kinds.size(); ++kind) {
    for (const schema::BlockFootprint& block : model.layer_kinds[kind]) {
      weights += stage.layer_counts[kind] * block.weights();
      for (const auto& [inputs, outputs, modules] : block.matmuls)
        adapter_weights +=
            stage.layer_counts[kind] * spec.lora.rank * ((modules * inputs) + outputs);
    }
  }
  stage.weights = real(weights);
  stage.trained_weights = real(spec.has_lora() ? adapter_weights : weights);
}

}  // namespace

ShardedModel::ShardedModel(const schema::ModelSpec& spec, const std::vector<schema::Shard>& shards)
    : spec(spec),
      head_outputs(spec.scalar_head ? 1 : spec.vocabulary_dim().values(shards.front().tp).size) {
  std::vector<std::size_t> kinds;
  for (const schema::LayerSpec& layer : spec.layers())
    kinds.push_back(find_kind(layer_kinds, layer, shards.front().tp));
  const int64_t last = std::ssize(shards) - 1;
  for (int64_t index = 0; index <= last; ++index) {
    StageGroup stage = {.shard = shards[index], .first = index};
    stage.layer_counts.resize(layer_kinds.size());
    for (int64_t layer = stage.shard.layers.first; layer < stage.shard.layers.end(); ++layer)
      ++stage.layer_counts[kinds[layer]];
    // The first and the last stage may also have the embedding or the head, so each is a group of
    // its own.
    if (index > 1 && index < last && stages.back().layer_counts == stage.layer_counts) {
      ++stages.back().count;
    } else {
      count_weights(*this, stages.emplace_back(std::move(stage)));
    }
  }
}

}  // namespace rollmesh::planner
