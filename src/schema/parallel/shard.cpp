#include "schema/parallel/shard.h"

#include <algorithm>

namespace rollmesh::schema {
namespace {

// Divides layers among pipeline stages by their multiply-adds per token.
class StageBalancer {
 public:
  StageBalancer(const ModelSpec& model, int64_t pp)
      : pp_(pp),
        head_cost_(model.head_outputs() * model.hidden()),
        first_shared_(find_first_shared_layer(model)) {
    for (const LayerSpec& layer : model.layers())
      cost_before_.push_back(cost_before_.back() + layer.matmul_weights());
  }

  [[nodiscard]] std::vector<Range> balance() const {
    std::vector<Range> best = deal(first_shared_);
    for (int64_t end = first_shared_ - 1; end >= pp_ - 1; --end) {
      std::vector<Range> next = deal(end);
      if (slowest(next) > slowest(best)) break;
      best = std::move(next);
    }
    return best;
  }

 private:
  [[nodiscard]] int64_t cost(Range layers) const {
    return cost_before_[layers.end()] - cost_before_[layers.first];
  }

  [[nodiscard]] int64_t slowest(const std::vector<Range>& stages) const {
    int64_t most = cost(stages.back()) + head_cost_;
    for (const Range& stage : stages) most = std::max(most, cost(stage));
    return most;
  }

  // The last stage gets the layers from `end` on, and the others share the rest. Early stages hold
  // more micro-batches in flight, so any remainder goes to the later ones.
  [[nodiscard]] std::vector<Range> deal(int64_t end) const {
    std::vector<Range> stages;
    int64_t first = 0;
    for (int64_t stage = 1; stage < pp_; ++stage) {
      const double target = real(cost_before_[end]) * real(stage) / real(pp_ - 1);
      // Every stage gets a layer, and leaves one for each stage that follows.
      int64_t next = first + 1;
      while (next < end - (pp_ - 1 - stage) && real(cost_before_[next + 1]) <= target + 0.5) ++next;
      stages.push_back({first, next - first});
      first = next;
    }
    stages.push_back({end, std::ssize(cost_before_) - 1 - end});
    return stages;
  }

  int64_t pp_;
  int64_t head_cost_;
  int64_t first_shared_;                    // the last stage cannot begin after this layer
  std::vector<int64_t> cost_before_ = {0};  // the total cost of the layers before each one
};

}  // namespace

bool Shard::has(ParamSite site) const {
  if (site.part == ParamSite::Part::layer) return intersect(layers, {site.layer, 1}).size > 0;
  return site.part == ParamSite::Part::head ? has_head : has_embedding;
}

std::vector<Shard> list_stage_shards(const ModelSpec& model, int64_t pp, Coordinate tp,
                                     Coordinate ep) {
  if (pp == 1) return {{.layers = {0, model.layer_count()}, .tp = tp, .ep = ep}};
  std::vector<Shard> shards;
  for (const Range& layers : StageBalancer(model, pp).balance()) {
    const bool is_last = std::ssize(shards) == pp - 1;
    shards.push_back({.layers = layers,
                      .tp = tp,
                      .has_embedding = model.is_tied() ? is_last : shards.empty(),
                      .has_head = is_last,
                      .ep = ep});
  }
  return shards;
}

Shard find_shard(const ModelSpec& model, const DeviceMesh& mesh, int64_t worker) {
  return list_stage_shards(model, mesh.shape.pp, mesh.coordinate(worker, Axis::tp),
                           mesh.coordinate(worker, Axis::ep))
      .at(mesh.coordinate(worker, Axis::pp).index);
}

std::vector<const BlockSpec*> list_blocks(const ModelSpec& model, const Shard& shard) {
  std::vector<const BlockSpec*> blocks;
  for (int64_t layer = shard.layers.first; layer < shard.layers.end(); ++layer) {
    for (const BlockSpec& block : model.layers()[layer].blocks) blocks.push_back(&block);
  }
  return blocks;
}

}  // namespace rollmesh::schema
