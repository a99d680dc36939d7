#pragma once

#include <optional>
#include <vector>

#include "schema/model/param_spec.h"
#include "schema/parallel/param_slice.h"
#include "schema/parallel/shard.h"

namespace rollmesh::schema {

// Rows that several workers of a stage hold. Each computes a part of their gradient.
struct ReplicatedRange {
  Range in_block;
  Range in_sum;  // where they lie among all such values of the block, on any of those workers
};

// Weights that lie end to end in one flat tensor: a layer's matrices, the other matrices, or all
// the vectors.
struct FlatBuffer {
  int64_t layer = no_layer;  // counted from the shard's first
  bool holds_matrices = true;
  int64_t size = 0;
  std::vector<ReplicatedRange> shared;
  int64_t sum_size = 0;
};

// Consecutive values of a block.
struct BufferRange {
  int64_t buffer = 0;
  Range values;
};

// What a shard has of a weight: its patches, one below the other.
struct LocalParam {
  BufferRange place;
  Shape shape;
};

// How a shard's values are laid out, and which of its data-parallel replicas owns each. Blocks are
// cut into buckets, the units of collectives, and every replica owns an equal slice of every
// bucket. Zeros pad them, so nothing has to divide evenly.
class FlatLayout {
 public:
  FlatLayout(const ModelSpec& model, const Shard& shard, int64_t replicas);

  [[nodiscard]] const std::vector<FlatBuffer>& buffers() const { return blocks_; }
  [[nodiscard]] const std::vector<BufferRange>& buckets() const { return buckets_; }
  // `layer` is counted from the shard's first.
  [[nodiscard]] std::optional<LocalParam> find(Role role, int64_t layer, Form form) const;

  // All of the shard, in its blocks.
  [[nodiscard]] const ParamSlices& whole() const { return whole_; }
  // What a replica owns of that, in its slices of the buckets.
  [[nodiscard]] ParamSlices owned(int64_t replica) const;
  // A replica's slice of a bucket, counted from its block's start.
  [[nodiscard]] Range slice(const BufferRange& bucket, int64_t replica) const;

 private:
  void add_weight(const ModelSpec& model, const Shard& shard, const ParamSpec& weight,
                  int64_t index);

  int64_t replicas_;
  std::vector<FlatBuffer> blocks_;
  std::vector<BufferRange> buckets_;
  std::map<std::tuple<Role, int64_t, Form>, LocalParam> locals_;
  ParamSlices whole_;
};

// The most values in a bucket, give or take padding, where there are several replicas. Collectives
// copy a bucket at a time.
inline constexpr int64_t bucket_values = int64_t{8} * 1024 * 1024;

// For each worker of a mesh, in its order: what it owns, or else all that it keeps between passes.
std::vector<ParamSlices> list_owned(const ModelSpec& model, const Placement& placement);
std::vector<ParamSlices> list_resident(const ModelSpec& model, const Placement& placement);

}  // namespace rollmesh::schema
