#pragma once

#include <variant>
#include <vector>

#include "schema/parallel/device_mesh.h"

// The rules by which tensor parallelism divides weights among ranks. Nothing has to divide evenly.
namespace rollmesh::schema {

// A dimension of a weight or an activation that tensor parallelism divides. It consists of units,
// which are heads or single features, and a unit is never divided.
class SplitDim {
 public:
  // Each feature has `unit_size` consecutive values, such as a gate and its up projection.
  static SplitDim features(int64_t count, int64_t unit_size = 1) {
    return {Rule::features, count, unit_size, 1};
  }
  // A rank gets the query heads that read its KV heads.
  static SplitDim query_heads(int64_t heads, int64_t kv_heads, int64_t head_size) {
    return {Rule::query_heads, heads, head_size, kv_heads};
  }
  // With more ranks than heads, several ranks hold each head.
  static SplitDim kv_heads(int64_t kv_heads, int64_t head_size) {
    return {Rule::kv_heads, kv_heads, head_size, kv_heads};
  }

  // The number of values in the whole dimension, and in one unit.
  [[nodiscard]] int64_t size() const { return count_ * unit_size_; }
  [[nodiscard]] int64_t unit_size() const { return unit_size_; }
  // A rank's part of the dimension, counted in units and in values.
  [[nodiscard]] Range units(Coordinate tp) const;
  [[nodiscard]] Range values(Coordinate tp) const;

  // The most ranks among which the dimension can be divided.
  [[nodiscard]] int64_t max_tp() const;
  // Whether several ranks hold some of the same units.
  [[nodiscard]] bool is_replicated(int64_t tp) const {
    return rule_ == Rule::kv_heads && tp > count_;
  }
  // Whether a lower rank holds this rank's units too.
  [[nodiscard]] bool is_copy(Coordinate tp) const;

  // Cuts a rank's part of the dimension at every rank boundary of each of `tp_sizes`. The chunks
  // are counted from the start of the rank's part. On batch-invariant kernels, a row-parallel layer
  // that sums its chunks' products in order gives the same bits at each of those tp sizes.
  [[nodiscard]] std::vector<Range> reduction_chunks(Coordinate tp,
                                                    const std::vector<int64_t>& tp_sizes) const;

 private:
  enum class Rule { features, query_heads, kv_heads };

  SplitDim(Rule rule, int64_t count, int64_t unit_size, int64_t kv_heads)
      : rule_(rule), count_(count), unit_size_(unit_size), kv_heads_(kv_heads) {}

  Rule rule_;
  int64_t count_;
  int64_t unit_size_;
  int64_t kv_heads_;
};

// Each rank holds some of the matrix's inputs, as in Megatron's row-parallel linear layer.
struct SplitInputs {
  SplitDim dim;
};

// Each rank holds some of the outputs, as in Megatron's column-parallel linear layer. A fused
// weight has several sections, one after another, and a rank holds its part of each.
struct SplitOutputs {
  std::vector<SplitDim> sections;
};

// The weight has a row for each of `ids`, which are in ascending order. A row goes to the rank
// whose part of the vocabulary has its id.
struct SplitTokenRows {
  SplitDim vocabulary;
  std::vector<int64_t> ids;
};

// Every rank holds the whole weight and computes a part of its gradient. The parts are summed.
struct Replicated {};

// Only the first rank holds the weight, because it is added before an all-reduce and must count
// once. A row-parallel layer's bias is an example.
struct FirstRankOnly {};

// How tensor parallelism divides one weight. It has no default value, so a weight whose rule was
// forgotten does not compile.
using TpSplit = std::variant<SplitInputs, SplitOutputs, SplitTokenRows, Replicated, FirstRankOnly>;
static_assert(!std::is_default_constructible_v<TpSplit>);

// Returns the range of positions in `ids`, which must be ascending, whose ids lie in `vocabulary`.
Range find_ids(const std::vector<int64_t>& ids, Range vocabulary);

}  // namespace rollmesh::schema
