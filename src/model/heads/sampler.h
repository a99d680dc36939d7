#pragma once

#include <optional>

#include "model/heads/vocab_projection.h"

namespace rollmesh::model {

// Token ids, each with a number.
using TokenValues = std::vector<std::pair<int64_t, float>>;

// A token to be sampled after one row of the residual stream.
struct SampleRequest {
  int64_t row;
  double uniform;  // the random number, in [0, 1)
  // If set, its temperature and truncation replace the sampler's.
  const Distribution* distribution = nullptr;
  TokenValues bias = {};  // added to the logits; no id may come twice
  // If set, that many of the likeliest ids are returned too. A greedy request then gets its
  // log-probabilities at temperature 1, because its own would all be 0.
  std::optional<int64_t> alternatives = {};
  const Adapter* adapter = nullptr;  // the served adapter that the pass applied to this row
};

// Each vector has an entry per request.
struct SamplerOutput {
  std::vector<int64_t> ids;
  std::vector<float> log_probs;
  std::vector<schema::SamplingMask> sampling_masks;  // empty unless asked for, with top-k or top-p
  std::vector<TokenValues> alternatives;             // with log-probabilities, the likeliest first
};

// Samples next tokens from the residual stream, with temperature, top-k, top-p and logit biases.
class Sampler {
 public:
  Sampler(const Model& model, Distribution distribution);

  // All ranks of the tp group call this, and each gets all the results. If `activations` is not
  // null, the pass's batch must have been added to it, and it receives the logits.
  [[nodiscard]] SamplerOutput sample(const Tensor& hidden, std::span<const SampleRequest> requests,
                                     bool keep_masks, ActivationCache* activations) const;

 private:
  // For this rank's part of the vocabulary.
  [[nodiscard]] Tensor local_logits(const Tensor& hidden,
                                    std::span<const SampleRequest> requests) const;
  [[nodiscard]] SamplerOutput sample_rows(const Tensor& logits,
                                          std::span<const SampleRequest> requests,
                                          bool keep_masks) const;
  // For requests that have the same settings, and so can share kernel calls.
  void sample_alike(const Tensor& logits, std::span<const SampleRequest> requests,
                    SamplerOutput& output) const;

  const kernels::Kernels& kernels_;
  Distribution distribution_;
  VocabProjection projection_;
};

}  // namespace rollmesh::model
