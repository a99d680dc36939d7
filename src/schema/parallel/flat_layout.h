#pragma once

#include <map>
#include <optional>
#include <vector>

#include "schema/parallel/placement.h"
#include "schema/parallel/shard.h"

namespace rollmesh::schema {

// Values of a buffer that several tensor-parallel ranks hold. Each rank computes a part of their
// gradient, and the ranks add the parts up in one all-reduce for the whole buffer.
struct ReplicatedRange {
  Range in_buffer;
  Range in_sum;  // where the values lie in the tensor that is all-reduced
};

// Weights that lie end to end in one flat tensor. A shard has one buffer for each layer's matrices,
// then one for its other matrices, one for everything that stays in float32, and last one for the
// vectors that never train.
struct FlatBuffer {
  int64_t layer = no_layer;  // counted from the shard's first layer
  bool is_float32 = false;   // whether it stays in float32 in a bfloat16 model
  bool is_frozen = false;    // see `ParamSpec::is_buffer`
  int64_t size = 0;
  std::vector<ReplicatedRange> replicated;
  int64_t sum_size = 0;  // the size of the tensor in which `replicated` is all-reduced
};

// Consecutive values of a buffer.
struct BufferRange {
  int64_t buffer = 0;
  Range values;
};

// A shard's part of one weight: the rectangles that it holds, stacked into one tensor.
struct LocalParam {
  BufferRange place;
  Shape shape;
};

// Lays a shard's weights out in flat buffers, and shards those over the data-parallel replicas as
// ZeRO does. Buffers are cut into buckets, which are the units of collectives, and every replica
// owns an equal slice of every bucket. Zeros pad the buffers, so nothing has to divide evenly.
class FlatLayout {
 public:
  // `params` must include all of the shard's weights. `ParamSlice::param` is an index into it.
  FlatLayout(const std::vector<ParamSpec>& params, const Shard& shard, int64_t replicas);

  [[nodiscard]] const std::vector<FlatBuffer>& buffers() const { return buffers_; }
  [[nodiscard]] const std::vector<BufferRange>& buckets() const { return buckets_; }
  // Returns the shard's part of a weight, or nothing if it holds no part of it.
  [[nodiscard]] std::optional<LocalParam> find(const std::string& module, ParamKind kind) const;

  // All of the shard's values. Each slice's `tensor` is the index of a buffer.
  [[nodiscard]] const ParamSlices& whole() const { return whole_; }
  // The values that a replica owns. Each slice's `tensor` is the index of a bucket, and its offset
  // counts from the start of the replica's part of that bucket.
  [[nodiscard]] ParamSlices owned(int64_t replica) const;
  // A replica's part of a bucket, counted from the start of the bucket's buffer.
  [[nodiscard]] Range owned_range(const BufferRange& bucket, int64_t replica) const;

 private:
  void add_param(const ParamSpec& param, int64_t index, const Shard& shard);

  int64_t replicas_;
  std::vector<FlatBuffer> buffers_;
  std::vector<BufferRange> buckets_;
  std::map<std::pair<std::string, ParamKind>, LocalParam> locals_;
  ParamSlices whole_;
};

// With several replicas, a bucket holds at most this many values, apart from padding.
inline constexpr int64_t bucket_values = int64_t{8} * 1024 * 1024;

// Lists, for each worker of the mesh in order, the values whose master weights that worker owns.
std::vector<ParamSlices> list_owned(const ModelSpec& model, const Placement& placement);
// Lists, for each worker of the mesh in order, the values that the worker holds between passes.
// Those are its whole shard, or with `shard_weights` only the values that it owns.
std::vector<ParamSlices> list_resident(const ModelSpec& model, const Placement& placement);

// The size of the largest buffer among the even layers (`parity` 0) or the odd layers (1). When
// weights or gradients are sharded, the layers of each parity take turns in one tensor of that
// size.
int64_t rotating_buffer_size(const std::vector<FlatBuffer>& buffers, int64_t parity);

}  // namespace rollmesh::schema
