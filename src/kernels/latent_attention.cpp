#include <cmath>

#include "kernels/kernels.h"

// Latent attention as ordinary attention with a single KV head, whose keys are also its values. The
// output's last columns, which the rotated keys give, are dropped.
namespace rollmesh::kernels {
namespace {

// `attention` divides the scores by the square root of the head size, which this factor undoes.
double latent_query_factor(const LatentQueries& queries) {
  return queries.scale * std::sqrt(real(queries.latent.size(2) + queries.rope.size(2)));
}

}  // namespace

Tensor Kernels::concatenate(const Tensor& first, const Tensor& second) const {
  const int64_t size = first.size(2);
  Tensor both = empty({first.size(0), first.size(1), size + second.size(2)}, at::kFloat);
  both.slice(2, 0, size).copy_(first);
  both.slice(2, size).copy_(second);
  return both;
}

Tensor Kernels::latent_attention(const LatentQueries& queries, const Tensor& cache,
                                 const AttentionMetadata& metadata) const {
  const Tensor whole =
      attention(concatenate(queries.latent, queries.rope).mul_(latent_query_factor(queries)),
                {cache, cache}, metadata, {});
  return empty(queries.latent.sizes(), whole.scalar_type())
      .copy_(whole.slice(2, 0, queries.latent.size(2)));
}

LatentAttentionGrads Kernels::latent_attention_backward(const Tensor& dy, const Tensor& /*output*/,
                                                        const LatentQueries& queries,
                                                        const Tensor& cache,
                                                        const AttentionMetadata& metadata) const {
  const double factor = latent_query_factor(queries);
  const Tensor zeros = empty({1}, at::kFloat).zero_().expand(queries.rope.sizes());
  // The kernels that use this default do not read the output.
  const AttentionGrads grads = attention_backward(
      concatenate(dy, zeros), {}, concatenate(queries.latent, queries.rope).mul_(factor),
      {cache, cache}, metadata, {});
  grads.queries.mul_(factor);
  const int64_t size = queries.latent.size(2);
  return {grads.queries.slice(2, 0, size), grads.queries.slice(2, size),
          grads.keys.add_(grads.values)};
}

}  // namespace rollmesh::kernels
