#pragma once

#include <optional>

#include "schema/blocks/footprint.h"

namespace rollmesh::schema {

// Causal grouped-query self-attention.
struct AttentionSpec {
  // The positions of the block's activations in its footprint.
  enum Activation : std::uint8_t {
    projected,  // the queries, keys and values before their norms and RoPE
    queries,    // the queries after their norm, RoPE and any scaling
    attended,   // the input of the output projection
  };

  int64_t hidden = 0;
  int64_t heads = 0;
  int64_t kv_heads = 0;
  int64_t head_size = 0;
  StoredLinear qkv;
  StoredLinear output;
  // The sliding window: how many positions a token attends to, itself included. 0 means full
  // attention.
  int64_t window = 0;
  // An index into `Architecture::ropes`, unless the block has no rotary embedding.
  std::optional<std::size_t> rope = {};
  // QK norm: each of these norms is applied to every head separately, before RoPE.
  std::optional<NormSpec> query_norm = {};
  std::optional<NormSpec> key_norm = {};
  // The factor of the attention scores, if it is not 1 / sqrt(head_size).
  std::optional<double> scale = {};

  [[nodiscard]] SplitDim query_dim() const {
    return SplitDim::query_heads(heads, kv_heads, head_size);
  }
  [[nodiscard]] SplitDim kv_dim() const { return SplitDim::kv_heads(kv_heads, head_size); }
  [[nodiscard]] LinearSpec qkv_linear() const {
    return LinearSpec::column_parallel(qkv, hidden, {query_dim(), kv_dim(), kv_dim()});
  }
  [[nodiscard]] LinearSpec output_linear() const {
    return LinearSpec::row_parallel(output, query_dim(), hidden);
  }

  [[nodiscard]] std::vector<LinearSpec> linears() const { return {qkv_linear(), output_linear()}; }
  [[nodiscard]] std::vector<NormSpec> norms() const;
  // The block keeps two tensors in the KV cache: the keys and the values.
  [[nodiscard]] std::optional<StateSpec> state() const { return StateSpec{kv_dim(), 2}; }
  [[nodiscard]] BlockFootprint footprint(Coordinate tp) const;
};

}  // namespace rollmesh::schema
