#pragma once

#include "model/heads/vocab_projection.h"

namespace rollmesh::model {

// Computes the log-probabilities of given tokens, and their gradients. Logits exist only for the
// rows that are scored, and only a chunk at a time.
class LmHead final : public OutputHead {
 public:
  LmHead(const Model& model, const Distribution& distribution);

  [[nodiscard]] std::vector<float> score(const Tensor& hidden, std::span<const ScoredToken> tokens,
                                         const ActivationCache::Lookup* cached) const override;
  // Scores and differentiates one chunk of tokens at a time, so that only that chunk's logits
  // exist.
  [[nodiscard]] Tensor backward(const Tensor& hidden, std::span<const ScoredToken> tokens,
                                const LossGrad& loss_grad, bool with_entropy,
                                const ActivationCache::Lookup* cached) const override;

 private:
  struct ScoredChunk;

  [[nodiscard]] ScoredChunk score_chunk(const Tensor& hidden, std::span<const ScoredToken> tokens,
                                        const ActivationCache::Lookup* cached) const;
  // The gradient of `chunk.logits`. `first` is the index that `loss_grad` is given for their first
  // row.
  [[nodiscard]] Tensor logits_grad(const ScoredChunk& chunk, int64_t first,
                                   const LossGrad& loss_grad, bool with_entropy) const;

  const kernels::Kernels& kernels_;
  const comm::ProcessGroup& tp_;
  VocabProjection projection_;
  float temperature_;
};

}  // namespace rollmesh::model
