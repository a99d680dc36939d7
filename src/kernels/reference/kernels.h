#pragma once

#include "kernels/kernels.h"

namespace rollmesh::kernels::reference {

// The definition of every operation, in plain ATen on any device. A linear layer's matmul returns
// the dtype of its weights, as under autocast. Norms, softmax and the residual stream are float32.
// These kernels are not batch-invariant: the last bits of a result depend on the rest of the batch.
class Kernels : public kernels::Kernels {
 public:
  explicit Kernels(at::Device device) : device_(device) {}

  [[nodiscard]] std::string name() const override;
  [[nodiscard]] at::Device device() const override;
  [[nodiscard]] bool bfloat16_is_faster() const override;
  [[nodiscard]] int64_t efficient_tokens() const override;
  [[nodiscard]] bool is_fused() const override;
  [[nodiscard]] bool is_exact() const override;
  [[nodiscard]] Tensor empty(at::IntArrayRef shape, at::ScalarType dtype) const override;

  [[nodiscard]] Tensor linear(const Tensor& x, const WeightAndBias& params,
                              const Tensor& residual) const override;
  [[nodiscard]] Tensor linear_backward(const Tensor& dy, const Tensor& x,
                                       const WeightAndBias& params) const override;
  [[nodiscard]] Tensor head_linear(const Tensor& x, const Tensor& weight) const override;
  void add_head_linear_grad(const Tensor& dy, const Tensor& x,
                            const Parameter& weight) const override;
  [[nodiscard]] Tensor norm(const Tensor& x, const WeightAndBias& params,
                            NormOptions options) const override;
  [[nodiscard]] Tensor norm_backward(const Tensor& dy, const Tensor& x, const WeightAndBias& params,
                                     NormOptions options,
                                     const Tensor& residual_grad) const override;
  [[nodiscard]] Tensor activate(const Tensor& x, ActivationOptions options) const override;
  [[nodiscard]] Tensor activate_backward(const Tensor& dy, const Tensor& x,
                                         ActivationOptions options) const override;
  [[nodiscard]] Tensor sigmoid_gate(const Tensor& x, const Tensor& gates) const override;
  [[nodiscard]] Tensor apply_rope(const Tensor& x, const RopeTable& rope) const override;
  void write_kv_cache(const Tensor& x, const Tensor& slots, const Tensor& cache) const override;
  [[nodiscard]] Tensor attention(const Tensor& queries, const KeyValues& kv,
                                 const AttentionMetadata& metadata,
                                 const AttentionOptions& options) const override;
  [[nodiscard]] AttentionGrads attention_backward(const Tensor& dy, const Tensor& output,
                                                  const Tensor& queries, const KeyValues& kv,
                                                  const AttentionMetadata& metadata,
                                                  const AttentionOptions& options) const override;
  [[nodiscard]] Routes route(const Tensor& logits, const RouterLayer& router) const override;
  [[nodiscard]] ExpertGroups group_by_expert(const Tensor& choices, int64_t experts) const override;
  [[nodiscard]] Tensor grouped_linear(const Tensor& x, const ExpertGroups& groups,
                                      const ExpertWeights& weights) const override;
  [[nodiscard]] Tensor grouped_linear_backward(const Tensor& dy, const Tensor& x,
                                               const ExpertGroups& groups,
                                               const ExpertWeights& weights) const override;
  [[nodiscard]] Tensor combine(const Tensor& rows, const Tensor& weights,
                               const Tensor& residual) const override;
  void cap_logits(const Tensor& logits, float cap) const override;
  [[nodiscard]] Tensor causal_conv(const Tensor& x, const Tensor& weight, const Tensor& history,
                                   const StateMetadata& metadata) const override;
  void causal_conv_backward(const Tensor& dy, const Tensor& x, const Parameter& weight,
                            const StateWithGrad& history, const StateMetadata& metadata,
                            const Tensor& dx) const override;
  [[nodiscard]] Tensor delta_rule(const DeltaRuleInputs& inputs, const DecayParams& params,
                                  const Tensor& state,
                                  const StateMetadata& metadata) const override;
  [[nodiscard]] DeltaRuleInputs delta_rule_backward(const Tensor& dy, const Tensor& output,
                                                    const DeltaRuleInputs& inputs,
                                                    const DecayParams& params,
                                                    const StateWithGrad& state,
                                                    const StateMetadata& metadata) const override;
  [[nodiscard]] SampledTokens sample(const Tensor& logits, std::span<const SamplingOptions> options,
                                     bool with_bitmaps) const override;
  [[nodiscard]] PackedMasks pack_masks(const Tensor& bitmaps) const override;
  void apply_masks(const Tensor& logits, const Tensor& words,
                   std::span<const Range> masks) const override;
  [[nodiscard]] TokenScores log_probs(const Tensor& logits, float temperature, const Tensor& ids,
                                      bool with_entropy) const override;
  [[nodiscard]] Tensor log_probs_backward(const TokenScores& dy, const Tensor& logits,
                                          float temperature, const Tensor& ids,
                                          const TokenScores& y, at::ScalarType weight_dtype,
                                          float logit_cap) const override;
  [[nodiscard]] Tensor sum_squares(const Tensor& x) const override;
  void optimizer_step(const Parameter& parameter, const AdamMoments& moments,
                      const OptimizerStep& step) const override;

 private:
  at::Device device_;
};

}  // namespace rollmesh::kernels::reference
