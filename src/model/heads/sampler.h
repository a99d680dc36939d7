#pragma once

#include <optional>

#include "kernels/download.h"
#include "model/heads/mask_collector.h"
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
  const Adapter* adapter = nullptr;       // the served adapter that the pass applied to this row
  std::span<const int32_t> allowed = {};  // the bitmap of the ids that may be sampled, or empty
  // Before `bias`, the logits of these distinct ids are divided by the penalty if they are
  // positive, and otherwise multiplied by it.
  std::vector<int64_t> repeated = {};
  float repetition_penalty = 1;
  // If set, this id is returned in place of a sampled one. The request must be a greedy one for
  // `top_logprobs`.
  std::optional<int64_t> given_id = {};
};

// The results of sampling. Each vector that is not empty has an entry per request.
struct SamplerOutput {
  std::vector<int64_t> ids;
  std::vector<float> log_probs;
  // Empty unless `keep_masks` is set and some request has `allowed` ids or a truncated
  // distribution.
  std::vector<schema::SamplingMask> sampling_masks;
  std::vector<TokenValues> top_logprobs;  // the likeliest first
};

// The tokens that `Sampler::launch` has asked the device to sample. The sampler must outlive it.
class PendingSamples {
 public:
  // Every request's sampled id, as an int64 tensor on the device. It is within the vocabulary even
  // if the logits are not finite, so the next step can embed it before the host has seen it.
  [[nodiscard]] const Tensor& ids() const { return ids_; }
  // Waits for the results, but not for work that was queued after `launch`. All tp ranks must wait
  // for their launches in the same order, and once for each.
  [[nodiscard]] SamplerOutput wait();

 private:
  friend class Sampler;

  // The results arrive as int32 words, chunk after chunk. A chunk has a row for each request: the
  // id, the bits of its log-probability, and `top_count` more such pairs. If masks are kept, the
  // masks' sizes and their first `sent_words` words follow.
  struct Chunk {
    int64_t requests;
    int64_t top_count;
    Tensor mask_words = {};  // on the device
    int64_t sent_words = 0;
  };

  Tensor ids_;
  std::vector<Chunk> chunks_;
  kernels::Download results_;
  MaskCollector* masks_ = nullptr;
};

// Samples next tokens from the residual stream, with temperature, truncation, grammars and
// penalties.
class Sampler {
 public:
  Sampler(const Model& model, Distribution distribution);

  // Keeps sampling masks in `store`, which must outlive the sampler, for as long as it has room.
  void set_mask_store(MaskStore& store) { masks_.set_store(store); }

  // Queues the sampling and one copy of its results to the host, and never waits for the device.
  // All ranks of the tp group call this, and each gets all the results. If `activations` is not
  // null, it must have reserved rows for the pass's batch, and it receives the logits.
  [[nodiscard]] PendingSamples launch(const Tensor& hidden, std::span<const SampleRequest> requests,
                                      bool keep_masks, ActivationCache* activations) const;

 private:
  // This tp rank's rows of a `PendingSamples::Chunk`, and their sampling masks if those are kept.
  struct SampledRows {
    Tensor results;
    Tensor bitmaps;
  };

  [[nodiscard]] const Distribution& distribution_of(const SampleRequest& request) const {
    return request.distribution != nullptr ? *request.distribution : distribution_;
  }
  // Returns the requests' logits for this tp rank's part of the vocabulary.
  [[nodiscard]] Tensor local_logits(const Tensor& hidden,
                                    std::span<const SampleRequest> requests) const;
  [[nodiscard]] SampledRows sample_rows(const Tensor& logits,
                                        std::span<const SampleRequest> requests, int64_t top_count,
                                        bool with_bitmaps) const;

  const kernels::Kernels& kernels_;
  Distribution distribution_;
  VocabProjection projection_;
  int64_t vocabulary_;
  mutable MaskCollector masks_;
};

}  // namespace rollmesh::model
