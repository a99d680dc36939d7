#include "schema/parallel/flat_layout.h"

#include <algorithm>

namespace rollmesh::schema {
namespace {

// Every weight and slice starts on a whole cache line, in bfloat16 too.
constexpr int64_t alignment = 64;

struct Cut {
  Rect box;
  Range shared_rows = {};  // if the stage's workers share some rows: those that any of them may
  bool is_copy = false;
};

// The rules of tensor parallelism. A layer's first matrices are cut by outputs and its second by
// inputs, so that the workers need only add their results up. Of an adapter, the factor on the
// side that is cut is cut likewise, and they share the other.
std::vector<Cut> cut_weight(const ModelSpec& model, const Shard& shard, const ParamSpec& weight) {
  const Rect all = weight.box();
  const auto rows = [&](int64_t start, Range range, int64_t unit = 1) {
    return Rect{{start + (range.first * unit), range.size * unit}, all.columns};
  };
  const auto only_if = [](bool is_held, const Cut& cut) {
    return is_held ? std::vector{cut} : std::vector<Cut>();
  };
  const Cut shared = {all, {0, shard.is_split ? all.rows.size : 0}, !shard.leads};
  const auto by_inputs = [&](Range range, int64_t unit) {
    if (weight.form == Form::up) return std::vector{shared};
    return weight.form == Form::bias ? only_if(shard.leads, {all})
                                     : only_if(true, {{all.rows, rows(0, range, unit).rows}});
  };
  const auto kv = [&](int64_t start) {
    return Cut{rows(start, shard.kv_heads, model.head_size),
               {start, shard.shares_kv ? model.kv_width() : 0},
               !shard.leads_kv};
  };
  const auto by_ids = [&](bool is_held) {
    const Range own = weight.form == Form::tokens
                          ? find_tokens(trainable_tokens(model, weight.role), shard.vocabulary)
                          : shard.vocabulary;
    return only_if(is_held && own.size > 0, {rows(0, own)});
  };
  if (weight.layer != no_layer && intersect(shard.layers, {weight.layer, 1}).size == 0) return {};
  switch (weight.role) {
    case Role::embedding:
      return by_ids(shard.has_embedding);
    case Role::positions:
      return only_if(shard.has_embedding && shard.leads, {all});
    case Role::head:
      return by_ids(shard.has_head);
    case Role::final_norm:
    case Role::score:
      return only_if(shard.has_head, shared);
    case Role::qkv:
      if (weight.form == Form::down) return {shared};
      return {{rows(0, shard.heads, model.head_size)},
              kv(model.query_width()),
              kv(model.query_width() + model.kv_width())};
    case Role::attention_out:
      return by_inputs(shard.heads, model.head_size);
    case Role::mlp_in:
      if (weight.form == Form::down) return {shared};
      if (!model.gated) return {{rows(0, shard.intermediate)}};
      return {{rows(0, shard.intermediate)}, {rows(model.intermediate, shard.intermediate)}};
    case Role::mlp_out:
      return by_inputs(shard.intermediate, 1);
    default:
      return {shared};
  }
}

// Consecutive values of a box are the end of a row, some whole rows, and the start of a row.
std::vector<Rect> boxes_of(const Rect& box, Range values) {
  const int64_t width = box.columns.size;
  std::vector<Rect> boxes;
  for (int64_t at = values.first; at < values.end(); at += boxes.back().size()) {
    const int64_t left = values.end() - at;
    const int64_t columns = std::min(left, width - (at % width));
    boxes.push_back({{box.rows.first + (at / width), columns == width ? left / width : 1},
                     {box.columns.first + (at % width), columns}});
  }
  return boxes;
}

std::vector<ParamSlices> list_patches(const ModelSpec& model, const Placement& placement,
                                      bool is_owned) {
  const CallOptions& layout = placement.options;
  const int64_t shards = layout.pp * layout.tp;
  std::vector<ParamSlices> patches(placement.mesh.size());
  for (int64_t index = 0; index < shards; ++index) {
    const FlatLayout partition(model, find_shard(model, placement, placement.mesh[index]),
                               layout.dp);
    for (int64_t replica = 0; replica < layout.dp; ++replica) {
      patches[(replica * shards) + index] = is_owned ? partition.owned(replica) : partition.whole();
    }
  }
  return patches;
}

}  // namespace

FlatLayout::FlatLayout(const ModelSpec& model, const Shard& shard, int64_t replicas)
    : replicas_(replicas) {
  for (int64_t layer = 0; layer < shard.layers.size; ++layer) blocks_.push_back({.layer = layer});
  blocks_.insert(blocks_.end(), {{}, {.holds_matrices = false}});
  const std::vector<ParamSpec> weights = list_params(model);
  for (int64_t index = 0; index < std::ssize(weights); ++index) {
    add_weight(model, shard, weights[index], index);
  }
  const int64_t unit = replicas * alignment;
  for (int64_t block = 0; block < std::ssize(blocks_); ++block) {
    int64_t& size = blocks_[block].size;
    size = round_up(size, unit);
    const int64_t count = ceil_div(size, replicas == 1 ? size + 1 : bucket_values);
    for (int64_t index = 0; index < count; ++index) {
      buckets_.push_back({block, split_evenly(size, count, index, unit)});
    }
  }
}

void FlatLayout::add_weight(const ModelSpec& model, const Shard& shard, const ParamSpec& weight,
                            int64_t index) {
  const std::vector<Cut> cuts = cut_weight(model, shard, weight);
  if (cuts.empty()) return;
  const bool is_matrix = weight.shape.size() == 2 && weight.role != Role::score;
  const int64_t layer = weight.layer == no_layer ? no_layer : weight.layer - shard.layers.first;
  const int64_t matrices = layer == no_layer ? shard.layers.size : layer;
  const int64_t block = is_matrix ? matrices : shard.layers.size + 1;
  const int64_t width = cuts.front().box.columns.size;

  Range values = {blocks_[block].size, 0};
  for (const auto& [box, shared_rows, is_copy] : cuts) {
    whole_.push_back({index, box, block, values.end(), width, is_copy});
    if (shared_rows.size > 0) {
      const int64_t start =
          blocks_[block].sum_size + ((box.rows.first - shared_rows.first) * width);
      blocks_[block].shared.push_back({{values.end(), box.size()}, {start, box.size()}});
      blocks_[block].sum_size += shared_rows.size * width;
    }
    values.size += box.size();
  }
  locals_[{weight.role, layer, weight.form}] = {
      {block, values}, is_matrix ? Shape{values.size / width, width} : Shape{values.size}};
  blocks_[block].size = round_up(values.end(), alignment);
}

std::optional<LocalParam> FlatLayout::find(Role role, int64_t layer, Form form) const {
  const auto found = locals_.find({role, layer, form});
  return found == locals_.end() ? std::nullopt : std::optional(found->second);
}

Range FlatLayout::slice(const BufferRange& bucket, int64_t replica) const {
  const int64_t size = bucket.values.size / replicas_;
  return {bucket.values.first + (replica * size), size};
}

ParamSlices FlatLayout::owned(int64_t replica) const {
  ParamSlices patches;
  for (const ParamSlice& patch : whole_) {
    for (const BufferRange& bucket :
         std::ranges::equal_range(buckets_, patch.tensor, {}, &BufferRange::buffer)) {
      const Range own = slice(bucket, replica);
      const Range values = intersect(own, {patch.offset, patch.rect.size()});
      for (const Rect& box : boxes_of(patch.rect, {values.first - patch.offset, values.size})) {
        ParamSlice& part = patches.emplace_back(patch.cut(box));
        part.tensor = &bucket - buckets_.data();
        part.offset -= own.first;
      }
    }
  }
  return patches;
}

std::vector<ParamSlices> list_owned(const ModelSpec& model, const Placement& placement) {
  return list_patches(model, placement, true);
}

std::vector<ParamSlices> list_resident(const ModelSpec& model, const Placement& placement) {
  return list_patches(model, placement, placement.options.shard_weights);
}

}  // namespace rollmesh::schema
