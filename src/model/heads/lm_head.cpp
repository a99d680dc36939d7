#include "model/heads/lm_head.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/stack.h>

#include <deque>

#include "kernels/download.h"

namespace rollmesh::model {

struct LmHead::ScoredChunk {
  // For all of the chunk's tokens:
  Tensor rows;
  Tensor hidden;
  Tensor normed;
  // For this tp rank's share of the tokens:
  Tensor ids;
  Tensor logits;
  kernels::TokenScores scores;
};

LmHead::LmHead(const Model& model, const Distribution& distribution, const MaskStore* masks)
    : kernels_(model.kernels()),
      tp_(model.parallel().tp),
      projection_(model, distribution.banned),
      temperature_(distribution.softmax_temperature()),
      masks_(masks) {}

LmHead::ScoredChunk LmHead::score_chunk(const Tensor& hidden, std::span<const ScoredToken> tokens,
                                        bool with_entropy,
                                        const ActivationCache::Lookup* cached) const {
  ScoredChunk chunk;
  const std::vector<int64_t> rows = list_field(tokens, &ScoredToken::row);
  chunk.rows = kernels_.upload(rows);
  chunk.hidden = hidden.index_select(0, chunk.rows);
  chunk.normed = projection_.normalize(chunk.hidden);
  Tensor local_logits = cached != nullptr ? cached->cache->read_logits(rows, *cached) : Tensor();
  if (!local_logits.defined()) local_logits = projection_.project(chunk.normed);
  chunk.logits = projection_.gather_own_rows(std::move(local_logits));
  const Range own_rows = projection_.own_rows(std::ssize(tokens));
  const std::span<const ScoredToken> own = tokens.subspan(own_rows.first, own_rows.size);
  chunk.ids = kernels_.upload(list_field(own, &ScoredToken::id));
  apply_sampling_masks(kernels_, chunk.logits, list_field(own, &ScoredToken::sampling_mask),
                       masks_);
  chunk.scores = kernels_.log_probs(chunk.logits, temperature_, chunk.ids, with_entropy);
  return chunk;
}

std::vector<float> LmHead::score(const Tensor& hidden, std::span<const ScoredToken> tokens,
                                 const ActivationCache::Lookup* cached) const {
  if (tokens.empty()) return {};
  std::vector<Tensor> log_probs;
  for_each_head_chunk(kernels_, tokens, [&](std::span<const ScoredToken> part, int64_t) {
    const Tensor own = score_chunk(hidden, part, /*with_entropy=*/false, cached).scores.log_probs;
    log_probs.push_back(projection_.all_gather_rows(own.unsqueeze(1), std::ssize(part)));
  });
  return kernels::download<float>(at::cat(log_probs));
}

kernels::TokenScores LmHead::evaluate_loss(const Tensor& scores, int64_t first,
                                           const LossGrad& loss_grad) const {
  const auto values = scores.accessor<float, 2>();
  const bool with_entropy = scores.size(0) > 1;
  std::vector<float> log_prob_grads;
  std::vector<float> entropy_grads;
  for (int64_t token = 0; token < scores.size(1); ++token) {
    const HeadOutput grads =
        loss_grad(first + token, {values[0][token], with_entropy ? values[1][token] : 0});
    log_prob_grads.push_back(grads.output);
    entropy_grads.push_back(grads.entropy);
  }
  return {kernels_.upload(log_prob_grads),
          with_entropy ? kernels_.upload(entropy_grads) : Tensor()};
}

Tensor LmHead::backward(const Tensor& hidden, std::span<const ScoredToken> tokens,
                        const LossGrad& loss_grad, bool with_entropy,
                        const ActivationCache::Lookup* cached) const {
  struct InFlight {
    ScoredChunk chunk;
    int64_t first_own;  // the index of the first token of this rank's share
    kernels::Download scores;
  };
  const Tensor hidden_grad = kernels_.empty(hidden.sizes(), at::kFloat).zero_();
  std::deque<InFlight> in_flight;
  const auto finish_oldest = [&] {
    auto& [chunk, first_own, scores] = in_flight.front();
    const Tensor logits_grad = kernels_.log_probs_backward(
        evaluate_loss(scores.wait(), first_own, loss_grad), chunk.logits, temperature_, chunk.ids,
        chunk.scores, projection_.weight_dtype(), projection_.logit_cap());
    const Tensor grad = projection_.backward(logits_grad, chunk.normed);
    kernels_.add_rows(hidden_grad, chunk.rows, projection_.normalize_backward(grad, chunk.hidden));
    in_flight.pop_front();
  };
  for_each_head_chunk(kernels_, tokens, [&](std::span<const ScoredToken> part, int64_t first) {
    ScoredChunk chunk = score_chunk(hidden, part, with_entropy, cached);
    kernels::Download scores(with_entropy
                                 ? at::stack({chunk.scores.log_probs, chunk.scores.entropies})
                                 : chunk.scores.log_probs.unsqueeze(0));
    in_flight.push_back({std::move(chunk), first + projection_.own_rows(std::ssize(part)).first,
                         std::move(scores)});
    if (std::ssize(in_flight) == kernels_.head_chunks().in_flight) finish_oldest();
  });
  while (!in_flight.empty()) finish_oldest();
  return tp_.all_reduce(hidden_grad);
}

}  // namespace rollmesh::model
