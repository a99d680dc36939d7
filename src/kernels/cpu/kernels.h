#pragma once

#include <memory>

#include "base/arena.h"
#include "kernels/cpu/variant.h"
#include "kernels/kernels.h"

namespace rollmesh::kernels::cpu {

// Tuned, multi-threaded CPU kernels with float32 activations. This class splits each operation into
// blocks and schedules them on threads, and the SIMD variant does the arithmetic.
//
// Every output element has one fixed order of summation. The kernels are therefore batch-invariant:
// a token's forward results have the same bits whatever else is in the batch and wherever its keys
// lie in the KV cache. No result depends on the number of threads.
class Kernels final : public kernels::Kernels {
 public:
  explicit Kernels(const SimdVariant& variant) : variant_(variant) {}

  [[nodiscard]] std::string name() const override;
  [[nodiscard]] at::Device device() const override;
  [[nodiscard]] bool bfloat16_is_faster() const override;
  [[nodiscard]] int64_t efficient_tokens() const override;
  [[nodiscard]] bool is_fused() const override;
  [[nodiscard]] int64_t attention_panel() const override;
  [[nodiscard]] bool is_exact() const override;
  void with_thread_team(c10::function_ref<void()> body) const override;
  [[nodiscard]] Tensor empty(at::IntArrayRef shape, at::ScalarType dtype) const override;

  [[nodiscard]] Tensor linear(const Tensor& x, const WeightAndBias& params,
                              const Tensor& residual) const override;
  [[nodiscard]] Tensor chunked_linear(const Tensor& x, const WeightAndBias& params,
                                      const Tensor& residual,
                                      std::span<const Range> chunks) const override;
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
  void add_low_rank(const Tensor& x, const Tensor& y, Range rows,
                    const LowRank& lora) const override;

  const SimdVariant& variant_;
  std::shared_ptr<Arena> arena_ = std::make_shared<Arena>();
};

}  // namespace rollmesh::kernels::cpu
