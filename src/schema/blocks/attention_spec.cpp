#include "schema/blocks/attention_spec.h"

#include <algorithm>

namespace rollmesh::schema {

LinearSpec AttentionSpec::qkv_linear() const {
  std::vector sections = {
      SplitDim::query_heads(heads, kv_heads, has_output_gate ? 2 * head_size : head_size)};
  if (!kv_source) sections.insert(sections.end(), values_are_keys ? 1 : 2, kv_dim());
  return LinearSpec::column_parallel(qkv, hidden, std::move(sections));
}

std::vector<ParamSpec> AttentionSpec::params(ParamSite site) const {
  std::vector<ParamSpec> all;
  for (const std::optional<NormSpec>& norm : {query_norm, key_norm}) {
    if (norm) std::ranges::move(norm->params(site), std::back_inserter(all));
  }
  if (sinks) {
    all.push_back({.parts = {{*sinks, {0, heads}}},
                   .kind = ParamKind::tensor,
                   .shape = {heads},
                   .site = site,
                   .tp_split = SplitOutputs{{SplitDim::query_heads(heads, kv_heads, 1)}}});
  }
  return all;
}

BlockFootprint AttentionSpec::footprint(Coordinate tp) const {
  const int64_t query_width = query_dim().values(tp).size;
  const int64_t qkv_width = qkv_linear().shape(tp).outputs;
  // The `projected` activation is saved if the backward pass of a QK norm or a gate reads it, or if
  // there is no RoPE, because the saved queries are then a view of it.
  const bool keeps_projected = query_norm || key_norm || has_output_gate || !rope;
  // Norms that span the heads work on whole rows, on every rank.
  const int64_t whole_width = norms_span_heads ? query_dim().size() + kv_dim().size() : 0;
  return {.activations = {{.width = qkv_width, .is_saved = keeps_projected},
                          {.width = query_width, .is_cached = false},
                          {.width = query_width}},
          .pointwise_width = qkv_width + whole_width,
          .temporary_width = std::max(qkv_width + query_width, whole_width),
          .attention_heads = query_dim().units(tp).size,
          .attention_width = query_width,
          .window = window,
          .shared_state_width = kv_source ? 2 * kv_dim().values(tp).size : 0};
}

}  // namespace rollmesh::schema
