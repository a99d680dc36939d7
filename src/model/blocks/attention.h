#pragma once

#include <optional>

#include "model/blocks/block.h"
#include "model/modules/linear.h"
#include "model/modules/split_norm.h"

namespace rollmesh::model {

// Computes a `schema::AttentionSpec` for this rank's heads.
class Attention final : public Block {
 public:
  Attention(const schema::BlockKind& spec, const ModuleContext& context);

  [[nodiscard]] Tensor forward(const Tensor& x, const Tensor& skip, const ForwardContext& context,
                               BlockActivations& activations) const override;
  [[nodiscard]] Tensor backward(const Tensor& dy, const Tensor& x, const ForwardContext& context,
                                const BlockActivations& activations,
                                const BlockState& state_grads) const override;
  bool restore(const ForwardContext& context, BlockActivations& activations) const override;

 private:
  [[nodiscard]] kernels::HeadTransform make_transform(const ForwardContext& context) const;
  [[nodiscard]] kernels::AttentionOptions make_options() const { return {spec_.window, sinks_}; }
  // Returns `projected` as `Kernels::rope_and_cache` takes it: with a part for the values, and
  // after any norms that span the heads.
  [[nodiscard]] Tensor prepare_heads(const Tensor& projected) const;
  // Turns the gradient of `prepare_heads`'s result into that of `projected`, in place.
  [[nodiscard]] Tensor prepare_heads_backward(const Tensor& grad, const Tensor& projected) const;

  const schema::AttentionSpec& spec_;
  int64_t heads_;
  int64_t kv_heads_;  // 0 if the block reads another layer's keys and values
  // This rank's queries and keys in a projection that has no gates.
  Range query_columns_;
  Range key_columns_;
  Linear qkv_;
  Linear output_;
  std::optional<Norm> query_norm_;
  std::optional<Norm> key_norm_;
  std::optional<Norm> value_norm_;
  std::vector<SplitNorm> spanning_norms_;  // none, or those of the queries and of the keys
  kernels::Parameter sinks_;
};

}  // namespace rollmesh::model
