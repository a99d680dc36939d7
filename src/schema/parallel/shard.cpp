#include "schema/parallel/shard.h"

#include <algorithm>
#include <set>

namespace rollmesh::schema {
namespace {

// Matrix products are fastest on multiples of 64, which a large dimension can afford.
Range share_aligned(int64_t total, int64_t parts, int64_t index) {
  constexpr int64_t unit = 64;
  return split_evenly(total, parts, index, total >= 4 * unit * parts ? unit : 1);
}

void assign_heads(const ModelSpec& model, int64_t tp, int64_t index, Shard& shard) {
  const int64_t group = model.heads / model.kv_heads;
  shard.shares_kv = tp > model.kv_heads;
  if (!shard.shares_kv) {
    shard.kv_heads = split_evenly(model.kv_heads, tp, index);
    shard.heads = {shard.kv_heads.first * group, shard.kv_heads.size * group};
    return;
  }
  // Each KV head has some workers, which split its query heads.
  const int64_t kv_head = index * model.kv_heads / tp;
  const Range workers = split_evenly(tp, model.kv_heads, kv_head);
  shard.kv_heads = {kv_head, 1};
  shard.heads = split_evenly(group, workers.size, index - workers.first);
  shard.heads.first += kv_head * group;
  shard.leads_kv = index == workers.first;
}

std::vector<Range> cut_at(const std::set<int64_t>& cuts, Range own, int64_t unit) {
  std::vector<Range> leaves;
  int64_t first = own.first;
  for (auto cut = cuts.upper_bound(first); first < own.end(); first = *cut++)
    leaves.push_back({(first - own.first) * unit, (*cut - first) * unit});
  return leaves;
}

}  // namespace

int64_t max_tp(const ModelSpec& model) {
  return std::min({model.heads, model.intermediate, model.vocabulary});
}

Range stage_layers(const ModelSpec& model, int64_t pp, int64_t stage) {
  const int64_t layers = model.layers();
  if (pp == 1) return {0, layers};
  // Multiply-adds per token and per value of the stream.
  const int64_t layer_cost =
      model.qkv_width() + model.query_width() + model.mlp_in_width() + model.intermediate;
  const auto slowest = [&](int64_t last) {
    return std::max((last * layer_cost) + model.head_width(),
                    ceil_div(layers - last, pp - 1) * layer_cost);
  };
  int64_t last = 0;
  while (last < layers - (pp - 1) && slowest(last + 1) <= slowest(last)) ++last;
  if (stage == pp - 1) return {layers - last, last};
  // Counted from the end: early stages keep more micro-batches, so they get the smaller shares.
  const Range mirrored = split_evenly(layers - last, pp - 1, pp - 2 - stage);
  return {layers - last - mirrored.end(), mirrored.size};
}

Shard find_shard(const ModelSpec& model, const CallOptions& layout, int64_t stage, int64_t index) {
  const bool is_last = stage == layout.pp - 1;
  Shard shard = {.layers = stage_layers(model, layout.pp, stage),
                 .intermediate = share_aligned(model.intermediate, layout.tp, index),
                 .vocabulary = share_aligned(model.vocabulary, layout.tp, index),
                 .has_embedding = model.tied ? is_last : stage == 0,
                 .has_head = is_last,
                 .is_split = layout.tp > 1,
                 .leads = index == 0};
  assign_heads(model, layout.tp, index, shard);
  return shard;
}

Shard find_shard(const ModelSpec& model, const Placement& placement, int64_t worker) {
  return find_shard(model, placement.options, placement.coordinate(worker, Axis::pp),
                    placement.coordinate(worker, Axis::tp));
}

ReductionChunks find_reduction_chunks(const ModelSpec& model, const Shard& shard,
                                      const std::vector<int64_t>& tps) {
  std::set<int64_t> heads = {shard.heads.end()};
  std::set<int64_t> intermediate = {shard.intermediate.end()};
  for (const int64_t tp : tps) {
    for (int64_t index = 0; index < tp; ++index) {
      const Shard other = find_shard(model, {.tp = tp}, 0, index);
      heads.insert(other.heads.first);
      intermediate.insert(other.intermediate.first);
    }
  }
  return {cut_at(heads, shard.heads, model.head_size), cut_at(intermediate, shard.intermediate, 1)};
}

ModelSpec narrow(const ModelSpec& model, const Shard& shard) {
  ModelSpec part = model;
  part.vocabulary = shard.vocabulary.size;
  part.intermediate = shard.intermediate.size;
  part.heads = shard.heads.size;
  part.kv_heads = shard.kv_heads.size;
  part.windows = {model.windows.begin() + shard.layers.first,
                  model.windows.begin() + shard.layers.end()};
  return part;
}

}  // namespace rollmesh::schema
