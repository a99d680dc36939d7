#include "model/heads/lm_head.h"

#include <ATen/ops/zeros.h>

#include <algorithm>
#include <optional>

#include "kernels/entropy.h"

namespace rollmesh::model {
namespace {

// Masks the ids that top-k and top-p excluded when each token was sampled, so that the softmax
// covers the same ids as the sampler's did.
void apply_sampling_masks(const Tensor& logits, std::span<const ScoredToken> tokens) {
  const auto has_mask = [](const ScoredToken& token) { return token.sampling_mask != nullptr; };
  if (std::ranges::none_of(tokens, has_mask)) return;
  const Tensor kept = at::zeros(logits.sizes(), at::kBool);
  for (int64_t row = 0; row < std::ssize(tokens); ++row) {
    if (has_mask(tokens[row])) {
      tokens[row].sampling_mask->set_kept(mask_row(kept, row));
    } else {
      std::ranges::fill(mask_row(kept, row), true);
    }
  }
  logits.masked_fill_(kept.to(logits.device()).logical_not_(), masked_logit);
}

}  // namespace

struct LmHead::ScoredChunk {
  // For all of the chunk's tokens:
  Tensor rows;
  Tensor hidden;
  Tensor normed;
  // For this tp rank's share of the tokens:
  Tensor ids;
  Tensor logits;
  std::vector<float> log_probs;
};

LmHead::LmHead(const Model& model, const Distribution& distribution)
    : kernels_(model.kernels()),
      tp_(model.parallel().tp),
      projection_(model, distribution.banned),
      temperature_(distribution.softmax_temperature()) {}

LmHead::ScoredChunk LmHead::score_chunk(const Tensor& hidden, std::span<const ScoredToken> tokens,
                                        const ActivationCache::Lookup* cached) const {
  ScoredChunk chunk;
  const std::vector<int64_t> rows = list_field(tokens, &ScoredToken::row);
  chunk.rows = kernels_.upload(rows);
  chunk.hidden = hidden.index_select(0, chunk.rows);
  chunk.normed = projection_.final_norm().forward(chunk.hidden);
  Tensor local_logits = cached != nullptr ? cached->cache->read_logits(rows, *cached) : Tensor();
  if (!local_logits.defined()) local_logits = projection_.project(chunk.normed);
  chunk.logits = projection_.gather_own_rows(std::move(local_logits));
  const Range own_rows = projection_.own_rows(std::ssize(tokens));
  if (own_rows.size == 0) return chunk;
  const std::span<const ScoredToken> own = tokens.subspan(own_rows.first, own_rows.size);
  chunk.ids = kernels_.upload(list_field(own, &ScoredToken::id));
  apply_sampling_masks(chunk.logits, own);
  chunk.log_probs =
      kernels::download<float>(kernels_.log_probs(chunk.logits, temperature_, chunk.ids));
  return chunk;
}

std::vector<float> LmHead::score(const Tensor& hidden, std::span<const ScoredToken> tokens,
                                 const ActivationCache::Lookup* cached) const {
  std::vector<float> log_probs;
  for_each_head_chunk(tokens, [&](std::span<const ScoredToken> chunk, int64_t) {
    projection_.append_from_all_ranks(std::tie(log_probs),
                                      score_chunk(hidden, chunk, cached).log_probs);
  });
  return log_probs;
}

Tensor LmHead::logits_grad(const ScoredChunk& chunk, int64_t first, const LossGrad& loss_grad,
                           bool with_entropy) const {
  if (chunk.log_probs.empty()) return chunk.logits.to(at::kFloat);
  std::optional<kernels::Entropy> entropy;
  std::vector<float> entropies(chunk.log_probs.size());
  if (with_entropy)
    entropies = kernels::download<float>(entropy.emplace(chunk.logits, temperature_).values);

  std::vector<float> log_prob_grads;
  std::vector<float> entropy_grads;
  for (int64_t row = 0; row < std::ssize(entropies); ++row) {
    const HeadOutput grads = loss_grad(first + row, {chunk.log_probs[row], entropies[row]});
    log_prob_grads.push_back(grads.output);
    entropy_grads.push_back(grads.entropy);
  }
  Tensor grad = kernels_.log_probs_backward(kernels_.upload(log_prob_grads), chunk.logits,
                                            temperature_, chunk.ids);
  if (entropy) grad.addcmul_(entropy->grads, kernels_.upload(entropy_grads).unsqueeze(1));
  return grad;
}

Tensor LmHead::backward(const Tensor& hidden, std::span<const ScoredToken> tokens,
                        const LossGrad& loss_grad, bool with_entropy,
                        const ActivationCache::Lookup* cached) const {
  const Tensor hidden_grad = kernels_.empty(hidden.sizes(), at::kFloat).zero_();
  for_each_head_chunk(tokens, [&](std::span<const ScoredToken> part, int64_t first) {
    const ScoredChunk chunk = score_chunk(hidden, part, cached);
    first += projection_.own_rows(std::ssize(part)).first;
    const Tensor grad =
        projection_.backward(logits_grad(chunk, first, loss_grad, with_entropy), chunk.normed);
    hidden_grad.index_add_(0, chunk.rows, projection_.final_norm().backward(grad, chunk.hidden));
  });
  return tp_.all_reduce(hidden_grad);
}

}  // namespace rollmesh::model
