#include "schema/blocks/attention_spec.h"

namespace rollmesh::schema {

std::vector<NormSpec> AttentionSpec::norms() const {
  std::vector<NormSpec> present;
  if (query_norm) present.push_back(*query_norm);
  if (key_norm) present.push_back(*key_norm);
  return present;
}

BlockFootprint AttentionSpec::footprint(Coordinate tp) const {
  const int64_t query_width = query_dim().values(tp).size;
  const int64_t qkv_width = query_width + (2 * kv_dim().values(tp).size);
  // The `projected` activation is saved if the backward pass of a QK norm reads it, or if there is
  // no RoPE, because the saved queries are then a view of it.
  const bool keeps_projected = query_norm || key_norm || !rope;
  return {.activations = {{.width = qkv_width, .is_saved = keeps_projected},
                          {.width = query_width, .is_cached = false},
                          {.width = query_width}},
          .pointwise_width = qkv_width,
          .temporary_width = qkv_width,
          .attention_heads = query_dim().units(tp).size,
          .attention_width = query_width,
          .window = window};
}

}  // namespace rollmesh::schema
