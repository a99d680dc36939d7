#pragma once

#include <optional>

#include "model/blocks/block.h"
#include "model/modules/head_linear.h"
#include "model/modules/linear.h"
#include "model/modules/norm.h"

namespace rollmesh::model {

// Computes a `schema::LatentAttentionSpec` for this rank's heads.
class LatentAttention final : public Block {
 public:
  LatentAttention(const schema::BlockKind& spec, const ModuleContext& context);

  [[nodiscard]] Tensor forward(const Tensor& x, const Tensor& skip, const ForwardContext& context,
                               BlockActivations& activations) const override;
  [[nodiscard]] Tensor backward(const Tensor& dy, const Tensor& x, const ForwardContext& context,
                                const BlockActivations& activations,
                                const BlockState& state_grads) const override;
  bool restore(const ForwardContext& context, BlockActivations& activations) const override;

 private:
  struct QueryUp {
    Norm norm;
    Linear linear;
  };

  // Returns the queries before RoPE, [tokens, heads, content | rope], given `query_`'s output.
  [[nodiscard]] Tensor project_queries(const Tensor& input, const ForwardContext& context) const;
  // Maps their content into the latent space, and rotates the rest.
  [[nodiscard]] kernels::LatentQueries absorb(const Tensor& queries,
                                              const ForwardContext& context) const;

  const schema::LatentAttentionSpec& spec_;
  int64_t heads_;
  Linear query_;
  std::optional<QueryUp> query_up_;
  Linear kv_down_;
  Norm latent_norm_;
  // The two halves of the spec's `kv_up`. The keys' half is transposed, to apply to the queries.
  HeadLinear to_latent_;
  HeadLinear to_values_;
  Linear output_;
};

}  // namespace rollmesh::model
