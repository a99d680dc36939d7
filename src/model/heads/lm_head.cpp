#include "model/heads/lm_head.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/stack.h>

#include <deque>

#include "kernels/download.h"
#include "model/heads/teacher_head.h"

namespace rollmesh::model {
namespace {

// Reads a host matrix that has a row for each token, and a column for each requested output.
std::vector<HeadOutput> read_outputs(const Tensor& matrix, const HeadRequest& request) {
  const auto values = matrix.accessor<float, 2>();
  std::vector<HeadOutput> outputs;
  for (int64_t token = 0; token < matrix.size(0); ++token) {
    int64_t column = 0;
    const auto next = [&](bool is_requested) { return is_requested ? values[token][column++] : 0; };
    outputs.push_back({next(true), next(request.with_entropy), next(request.teacher != nullptr),
                       next(request.with_is_top)});
  }
  return outputs;
}

// Like `for_each_head_chunk`, but all tokens of a chunk have the same temperature.
template <class Body>
void for_each_chunk(const kernels::Kernels& kernels, std::span<const ScoredToken> tokens,
                    const HeadRequest& request, const Body& body) {
  const auto run = [&] {
    for (int64_t first = 0, end = 0; first < std::ssize(tokens); first = end) {
      while (end < std::ssize(tokens) && tokens[end].temperature == tokens[first].temperature)
        ++end;
      for_each_head_chunk(
          kernels, tokens.subspan(first, end - first),
          [&](std::span<const ScoredToken> part, int64_t offset) { body(part, first + offset); });
    }
  };
  // Entropies and divergences need all threads for ATen's operations.
  request.with_entropy || request.teacher != nullptr ? run() : kernels.with_thread_team(run);
}

}  // namespace

struct LmHead::ScoredChunk {
  // For all of the chunk's tokens:
  float temperature = 1;
  Tensor rows;
  Tensor hidden;
  Tensor normed;
  // For this tp rank's share of the tokens:
  Tensor ids;
  Tensor logits;
  kernels::TokenScores scores;
  TeacherHead::Comparison comparison;
  Tensor outputs;  // as `read_outputs` takes them
};

LmHead::LmHead(const Model& model, const Distribution& distribution, const MaskStore* masks)
    : kernels_(model.kernels()),
      tp_(model.parallel().tp),
      projection_(model, distribution.banned),
      temperature_(distribution.softmax_temperature()),
      masks_(masks) {}

LmHead::ScoredChunk LmHead::score_chunk(const Tensor& hidden, std::span<const ScoredToken> tokens,
                                        int64_t first, const HeadRequest& request) const {
  ScoredChunk chunk;
  chunk.temperature = tokens.front().temperature > 0 ? tokens.front().temperature : temperature_;
  const std::vector<int64_t> rows = list_field(tokens, &ScoredToken::row);
  chunk.rows = kernels_.upload(rows);
  chunk.hidden = hidden.index_select(0, chunk.rows);
  chunk.normed = projection_.normalize(chunk.hidden);
  const ActivationCache::Lookup* cached = request.cached;
  Tensor local_logits = cached != nullptr ? cached->cache->read_logits(rows, *cached) : Tensor();
  if (!local_logits.defined()) local_logits = projection_.project(chunk.normed);
  chunk.logits = projection_.gather_own_rows(std::move(local_logits));
  const Range own_rows = projection_.own_rows(std::ssize(tokens));
  const std::span<const ScoredToken> own = tokens.subspan(own_rows.first, own_rows.size);
  chunk.ids = kernels_.upload(list_field(own, &ScoredToken::id));
  if (request.teacher != nullptr) {
    chunk.comparison =
        request.teacher->compare(request.teacher_states.narrow(0, first, std::ssize(tokens)),
                                 chunk.logits, projection_.logit_cap());
  }
  apply_sampling_masks(kernels_, chunk.logits, list_field(own, &ScoredToken::sampling_mask),
                       masks_);
  chunk.scores =
      kernels_.log_probs(chunk.logits, chunk.temperature, chunk.ids, request.with_entropy);
  std::vector<Tensor> columns = {chunk.scores.log_probs};
  if (request.with_entropy) columns.push_back(chunk.scores.entropies);
  if (request.teacher != nullptr) columns.push_back(chunk.comparison.divergences);
  if (request.with_is_top) {
    const Tensor chosen = chunk.logits.gather(1, chunk.ids.unsqueeze(1)).squeeze(1);
    columns.push_back(chosen.ge(chunk.logits.amax(1)).to(at::kFloat));
  }
  chunk.outputs = columns.size() == 1 ? columns.front().unsqueeze(1) : at::stack(columns, 1);
  return chunk;
}

std::vector<HeadOutput> LmHead::score(const Tensor& hidden, std::span<const ScoredToken> tokens,
                                      const HeadRequest& request) const {
  if (tokens.empty()) return {};
  std::vector<Tensor> outputs;
  for_each_chunk(kernels_, tokens, request, [&](std::span<const ScoredToken> part, int64_t first) {
    outputs.push_back(projection_.all_gather_rows(score_chunk(hidden, part, first, request).outputs,
                                                  std::ssize(part)));
  });
  return read_outputs(at::cat(outputs).cpu(), request);
}

Tensor LmHead::differentiate(const ScoredChunk& chunk, std::span<const HeadOutput> grads) const {
  const auto upload = [&](float HeadOutput::* field) {
    return kernels_.upload(list_field(grads, field));
  };
  const Tensor logits_grad = kernels_.log_probs_backward(
      {upload(&HeadOutput::output),
       chunk.scores.entropies.defined() ? upload(&HeadOutput::entropy) : Tensor()},
      chunk.logits, chunk.temperature, chunk.ids, chunk.scores, projection_.weight_dtype(),
      projection_.logit_cap());
  if (const Tensor& own = chunk.comparison.grads; own.defined()) {
    logits_grad.narrow(1, 0, own.size(1))
        .add_(own.mul_(upload(&HeadOutput::divergence).unsqueeze(1)));
  }
  return logits_grad;
}

Tensor LmHead::backward(const Tensor& hidden, std::span<const ScoredToken> tokens,
                        const LossGrad& loss_grad, const HeadRequest& request) const {
  struct InFlight {
    ScoredChunk chunk;
    int64_t first_own;  // the index of the first token of this rank's share
    kernels::Download outputs;
  };
  const Tensor hidden_grad = kernels_.empty(hidden.sizes(), at::kFloat).zero_();
  std::deque<InFlight> in_flight;
  const auto finish_oldest = [&] {
    auto& [chunk, first_own, outputs] = in_flight.front();
    std::vector<HeadOutput> grads;
    for (const HeadOutput& output : read_outputs(outputs.wait(), request))
      grads.push_back(loss_grad(first_own + std::ssize(grads), output));
    const Tensor grad = projection_.backward(differentiate(chunk, grads), chunk.normed);
    kernels_.add_rows(hidden_grad, chunk.rows, projection_.normalize_backward(grad, chunk.hidden));
    in_flight.pop_front();
  };
  for_each_chunk(kernels_, tokens, request, [&](std::span<const ScoredToken> part, int64_t first) {
    ScoredChunk chunk = score_chunk(hidden, part, first, request);
    kernels::Download outputs(chunk.outputs);
    in_flight.push_back({std::move(chunk), first + projection_.own_rows(std::ssize(part)).first,
                         std::move(outputs)});
    if (std::ssize(in_flight) == kernels_.head_chunks().in_flight) finish_oldest();
  });
  while (!in_flight.empty()) finish_oldest();
  return tp_.all_reduce(hidden_grad);
}

}  // namespace rollmesh::model
