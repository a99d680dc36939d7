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
  stage.weights = real(table_rows * spec.hidden());
  if (const auto& inputs = spec.architecture->per_layer_inputs;
      inputs && stage.shard.has_embedding) {
    stage.weights += real((inputs->rows_dim().values(stage.shard.tp).size + spec.hidden()) *
                          (spec.stream_width(0) - spec.hidden()));
  }
  stage.trained_weights = spec.has_lora() ? 0 : stage.weights;
  const auto count_trained = [&](const schema::MatmulShape& matmul) {
    const auto [inputs, outputs, modules] = matmul;
    if (spec.has_lora() && modules == 0) return int64_t{0};
    return spec.has_lora() ? spec.lora.rank * ((modules * inputs) + outputs) : matmul.weights();
  };
  for (std::size_t kind = 0; kind < model.layer_kinds.size(); ++kind) {
    const int64_t layers = stage.layer_counts[kind];
    for (const schema::BlockFootprint& block : model.layer_kinds[kind]) {
      for (const schema::MatmulShape& matmul : block.matmuls) {
        stage.weights += real(layers * matmul.weights());
        stage.trained_weights += real(layers * count_trained(matmul));
      }
      const int64_t experts = layers * ceil_div(block.experts, stage.shard.ep.size);
      for (const schema::MatmulShape& matmul : block.expert_matmuls) {
        stage.expert_weights += real(experts * matmul.weights());
        if (!spec.has_lora() || spec.lora.adapts_experts)
          stage.trained_expert_weights += real(experts * count_trained(matmul));
      }
    }
  }
  stage.weights += stage.expert_weights;
  stage.trained_weights += stage.trained_expert_weights;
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
