#pragma once

#include <optional>

#include "model/heads/vocab_projection.h"

namespace rollmesh::model {

// Pairs of a token id and a value, such as a logit bias or a log-probability.
using TokenValues = std::vector<std::pair<int64_t, float>>;

// A request to sample the next token from one row of the residual stream.
struct SampleRequest {
  int64_t row;
  double uniform;  // the random number, in [0, 1)
  // If set, its temperature and truncation replace the sampler's.
  const Distribution* distribution = nullptr;
  TokenValues bias = {};  // added to the logits; no id may come twice
  // OpenAI's `top_logprobs`: if set, this many of the likeliest ids are returned with their
  // log-probabilities. A greedy request then reports the log-probabilities of the full softmax at
  // temperature 1, because the greedy distribution gives its one token a log-probability of 0.
  std::optional<int64_t> top_logprobs = {};
  const Adapter* adapter = nullptr;  // the served adapter that the pass applied to this row
};

// The results of sampling. Each vector that is not empty has an entry per request.
struct SamplerOutput {
  std::vector<int64_t> ids;
  std::vector<float> log_probs;
  // Empty unless `keep_masks` is set and the sampler's own distribution excludes ids by top-k,
  // top-p or greedy decoding.
  std::vector<schema::SamplingMask> sampling_masks;
  std::vector<TokenValues> top_logprobs;  // the likeliest first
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
  // Returns the requests' logits for this tp rank's part of the vocabulary.
  [[nodiscard]] Tensor local_logits(const Tensor& hidden,
                                    std::span<const SampleRequest> requests) const;
  [[nodiscard]] SamplerOutput sample_rows(const Tensor& logits,
                                          std::span<const SampleRequest> requests,
                                          bool keep_masks) const;
  // Samples requests that have the same settings with one set of kernel launches, and appends the
  // results to `output`.
  void sample_with_same_settings(const Tensor& logits, std::span<const SampleRequest> requests,
                                 SamplerOutput& output) const;

  const kernels::Kernels& kernels_;
  Distribution distribution_;
  VocabProjection projection_;
};

}  // namespace rollmesh::model
