#pragma once

#include <optional>

#include "schema/blocks/footprint.h"

namespace rollmesh::schema {

// Causal grouped-query self-attention.
struct AttentionSpec {
  // The positions of the block's activations in its footprint.
  enum Activation : std::uint8_t {
    projected,  // the queries, any gates, keys and values, before their norms and RoPE
    queries,    // the queries after their norm, RoPE and any scaling
    attended,   // attention's output, before any gate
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
  // QK norm, which comes before RoPE. It is applied to every head separately, unless
  // `norms_span_heads` is set.
  std::optional<NormSpec> query_norm = {};
  std::optional<NormSpec> key_norm = {};
  // The factor of the attention scores, if it is not 1 / sqrt(head_size).
  std::optional<double> scale = {};
  // Whether `query_norm` is one norm over all query heads, and `key_norm` one over all KV heads.
  bool norms_span_heads = false;
  // A norm of each value head. It has no weights, and needs QK norms of single heads.
  std::optional<NormSpec> value_norm = {};
  // Whether the values are the keys before their norm and RoPE, so that `qkv` has no value part.
  bool values_are_keys = false;
  // Whether the projection gives each query head a gate, right after it. The head's output is
  // multiplied by the sigmoid of its gate.
  bool has_output_gate = false;
  // The name of the attention sinks, if there are any: a score for each head that joins the
  // denominator of its softmax.
  std::optional<std::string> sinks = {};
  // KV sharing: an earlier layer, whose first block's keys and values this block reads. It then has
  // none of its own, and `qkv` makes only the queries.
  std::optional<int64_t> kv_source = {};

  [[nodiscard]] SplitDim query_dim() const {
    return SplitDim::query_heads(heads, kv_heads, head_size);
  }
  [[nodiscard]] SplitDim kv_dim() const { return SplitDim::kv_heads(kv_heads, head_size); }
  [[nodiscard]] LinearSpec qkv_linear() const;
  [[nodiscard]] LinearSpec output_linear() const {
    return LinearSpec::row_parallel(output, query_dim(), hidden);
  }

  [[nodiscard]] std::vector<LinearSpec> linears() const { return {qkv_linear(), output_linear()}; }
  [[nodiscard]] std::vector<ParamSpec> params(ParamSite site) const;
  // Without a `kv_source`, the block keeps two tensors in the KV cache: the keys and the values.
  [[nodiscard]] std::optional<StateSpec> state() const {
    return kv_source ? std::nullopt : std::optional(StateSpec{kv_dim(), 2});
  }
  [[nodiscard]] BlockFootprint footprint(Coordinate tp) const;
};

}  // namespace rollmesh::schema
