#pragma once

#include <optional>

#include "model/output_head.h"

namespace rollmesh::model {

// Ids, each with a number.
using TokenValues = std::vector<std::pair<int64_t, float>>;

// A token to draw after a row of the decoder's output, with its number in [0, 1).
struct SampleRequest {
  int64_t row;
  double uniform;
  const Distribution* distribution = nullptr;  // in place of the head's, but for its banned ids
  TokenValues bias = {};                       // added to the logits; an id comes once
  // If set, that many of the likeliest ids are wanted too. A greedy draw's log-probabilities are
  // then those at temperature 1, since its own say nothing.
  std::optional<int64_t> alternatives = {};
  const Decoder* adapter = nullptr;  // one that the pass applied to this row
};

struct SamplerOutput {
  std::vector<int64_t> ids;
  std::vector<float> log_probs;
  std::vector<schema::SamplingMask> sampling_masks;  // if asked for, and there is truncation
  std::vector<TokenValues> alternatives;  // with their log-probabilities, the likeliest first
};

// The final norm, the projection to the vocabulary and the softmax. Logits exist only for the rows
// that are asked about, a chunk at a time.
//
// A stage's workers each project a chunk to their part of the vocabulary, and then swap parts so
// that each has whole rows for its share of the chunk. So the softmax, top-k and top-p are those of
// one worker.
class LmHead final : public OutputHead {
 public:
  LmHead(const Decoder& decoder, const Distribution& distribution);

  // Of this worker's part of the vocabulary. `draws`, if any, name each row's adapter.
  [[nodiscard]] Tensor logits(const Tensor& hidden,
                              std::span<const SampleRequest> draws = {}) const;
  // All the results, on every worker. A memo must have been told of the pass, and gets the logits.
  [[nodiscard]] SamplerOutput sample(const Tensor& hidden, std::span<const SampleRequest> draws,
                                     bool keep_sets, ActivationCache* memo) const;
  [[nodiscard]] std::vector<float> score(const Tensor& hidden, std::span<const ScoredToken> targets,
                                         const ActivationCache::Lookup* recall) const override;
  // Scores a chunk and differentiates it while its logits exist.
  [[nodiscard]] Tensor backward(const Tensor& hidden, std::span<const ScoredToken> targets,
                                const LossGrad& slope, bool with_entropy,
                                const ActivationCache::Lookup* recall) const override;

 private:
  struct Scored;

  [[nodiscard]] Range own_rows(int64_t rows) const {
    return split_evenly(rows, tp_.size(), tp_.rank());
  }
  [[nodiscard]] Tensor project(const Tensor& normed) const;
  // From every row of this worker's part of the vocabulary to its share of the whole rows.
  [[nodiscard]] Tensor swap_parts(Tensor logits) const;
  [[nodiscard]] Tensor project_backward(const Tensor& grad, const Tensor& normed) const;
  [[nodiscard]] SamplerOutput draw_rows(const Tensor& whole_rows,
                                        std::span<const SampleRequest> draws, bool keep_sets) const;
  void draw_alike(const Tensor& scores, std::span<const SampleRequest> draws,
                  SamplerOutput& drawn) const;
  [[nodiscard]] Scored score_chunk(const Tensor& hidden, std::span<const ScoredToken> targets,
                                   const ActivationCache::Lookup* recall) const;
  // The gradient of the logits. `first` is the index of their first row's target.
  [[nodiscard]] Tensor differentiate(const Scored& scored, int64_t first, const LossGrad& slope,
                                     bool with_entropy) const;

  const kernels::Kernels& kernels_;
  const comm::ProcessGroup& tp_;
  std::vector<int64_t> widths_;  // of the workers' parts of the vocabulary
  kernels::NormOptions norm_;
  kernels::WeightAndBias final_norm_;
  kernels::WeightAndBias projection_;
  const TrainableTokens& tokens_;
  float temperature_;
  kernels::Truncation truncation_;
  Tensor banned_;
};

// The logits after each token of one sequence, [tokens, vocabulary], for comparison with a peer.
// The decoder must be whole.
Tensor sequence_logits(const Decoder& decoder, const std::vector<int64_t>& ids);

}  // namespace rollmesh::model
