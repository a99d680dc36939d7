#pragma once

#include <array>

#include "model/blocks/block.h"
#include "model/modules/linear.h"
#include "model/modules/norm.h"

namespace rollmesh::model {

// Computes a `schema::DeltaNetSpec` for this rank's heads.
class DeltaNet final : public Block {
 public:
  DeltaNet(const schema::BlockKind& spec, const ModuleContext& context);

  [[nodiscard]] Tensor forward(const Tensor& x, const Tensor& skip, const ForwardContext& context,
                               BlockActivations& activations) const override;
  [[nodiscard]] Tensor backward(const Tensor& dy, const Tensor& x, const ForwardContext& context,
                                const BlockActivations& activations,
                                const BlockState& state_grads) const override;
  bool restore(const ForwardContext& context, BlockActivations& activations) const override;

 private:
  // The queries, the keys and the values, in that order, are what the convolution is applied to.
  static constexpr std::size_t convolved_parts = 3;
  using Convolved = std::array<Tensor, convolved_parts>;

  // Returns a view, [tokens, key heads, width], of each kind of output of a linear layer.
  [[nodiscard]] std::vector<Tensor> split_outputs(const Tensor& x,
                                                  const std::vector<int64_t>& widths) const;
  // Returns a view of each of `DeltaNetSpec::state_widths`, of a state or of its gradient.
  [[nodiscard]] std::vector<Tensor> split_state(const Tensor& state) const;
  [[nodiscard]] Tensor by_value_head(const Tensor& x) const;

  // In these three, `saved` are the block's activations.
  [[nodiscard]] Convolved convolve(const std::vector<Tensor>& saved, const Tensor& state,
                                   const kernels::StateMetadata& metadata) const;
  [[nodiscard]] kernels::DeltaRuleInputs make_inputs(const std::vector<Tensor>& saved,
                                                     const Convolved& convolved) const;
  [[nodiscard]] Tensor mix(const std::vector<Tensor>& saved, const Tensor& state,
                           const kernels::StateMetadata& metadata) const;
  // Returns the rows [z | norm(mixed)], of which a gated activation makes the output layer's input.
  [[nodiscard]] Tensor join_with_gate(const std::vector<Tensor>& saved) const;

  const schema::DeltaNetSpec& spec_;
  int64_t key_heads_;
  Linear projection_;
  Linear gates_;
  Linear output_;
  Norm norm_;
  std::array<kernels::Parameter, convolved_parts> convolutions_;
  std::array<kernels::NormLayer, 2> unit_norms_;  // of the queries and of the keys
  kernels::DecayParams decay_;
};

}  // namespace rollmesh::model
