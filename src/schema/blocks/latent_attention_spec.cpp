#include "schema/blocks/latent_attention_spec.h"

#include <algorithm>

namespace rollmesh::schema {

LinearSpec LatentAttentionSpec::query_linear() const {
  // Like a single KV head, the low-rank query is whole on every rank.
  const SplitDim outputs =
      query_up ? SplitDim::kv_heads(1, query_up->norm.width) : head_dim(content_size + rope_size);
  return LinearSpec::column_parallel(query, hidden, {outputs});
}

std::optional<LinearSpec> LatentAttentionSpec::query_up_linear() const {
  if (!query_up) return std::nullopt;
  return LinearSpec::column_parallel(query_up->linear, query_up->norm.width,
                                     {head_dim(content_size + rope_size)});
}

std::vector<LinearSpec> LatentAttentionSpec::linears() const {
  std::vector all = {query_linear(), kv_down_linear(), kv_up_linear(), output_linear()};
  if (std::optional<LinearSpec> up = query_up_linear()) all.insert(all.begin() + 1, std::move(*up));
  return all;
}

std::vector<ParamSpec> LatentAttentionSpec::params(ParamSite site) const {
  std::vector<ParamSpec> all = latent_norm.params(site);
  if (query_up) std::ranges::move(query_up->norm.params(site), std::back_inserter(all));
  return all;
}

BlockFootprint LatentAttentionSpec::footprint(Coordinate tp) const {
  const int64_t own_heads = head_dim(1).units(tp).size;
  const int64_t cached_width = cached_dim().size();
  const int64_t query_width = own_heads * cached_width;
  // The queries in the latent space are the widest tensor, so the backward pass computes them again
  // instead of saving them. It holds them and the output's gradient twice each, their gradient, and
  // the gradient of the projection.
  return {.activations = {{query_linear().shape(tp).outputs},
                          {cached_width},
                          {own_heads * latent_size()}},
          .pointwise_width = (own_heads * rope_size) + cached_width,
          .temporary_width = 11 * query_width / 4,
          .attention_heads = own_heads,
          .attention_width = (query_width + (own_heads * latent_size())) / 2};
}

}  // namespace rollmesh::schema
