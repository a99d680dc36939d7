#pragma once

#include "model/heads/vocab_projection.h"

namespace rollmesh::model {

// Computes the log-probabilities of given tokens, and their gradients. Logits exist only for the
// rows that are scored, and only a chunk at a time.
class LmHead final : public OutputHead {
 public:
  LmHead(const Model& model, const Distribution& distribution, const MaskStore* masks);

  [[nodiscard]] std::vector<HeadOutput> score(const Tensor& hidden,
                                              std::span<const ScoredToken> tokens,
                                              const HeadRequest& request) const override;
  // Scores and differentiates the tokens chunk by chunk, so that only the logits of the chunks in
  // flight exist.
  [[nodiscard]] Tensor backward(const Tensor& hidden, std::span<const ScoredToken> tokens,
                                const LossGrad& loss_grad,
                                const HeadRequest& request) const override;

 private:
  struct ScoredChunk;

  // Queues a chunk's forward pass on the device, and does not wait for it. `first` is the index of
  // the chunk's first token in the request.
  [[nodiscard]] ScoredChunk score_chunk(const Tensor& hidden, std::span<const ScoredToken> tokens,
                                        int64_t first, const HeadRequest& request) const;
  // Returns the gradient of a chunk's logits, given the loss's for each of this rank's tokens.
  [[nodiscard]] Tensor differentiate(const ScoredChunk& chunk,
                                     std::span<const HeadOutput> grads) const;

  const kernels::Kernels& kernels_;
  const comm::ProcessGroup& tp_;
  VocabProjection projection_;
  float temperature_;
  const MaskStore* masks_;
};

}  // namespace rollmesh::model
