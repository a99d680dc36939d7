#include "model/heads/sampler.h"

#include <algorithm>

namespace rollmesh::model {
namespace {

bool have_same_settings(const SampleRequest& one, const SampleRequest& other) {
  if (one.top_logprobs != other.top_logprobs) return false;
  if (one.distribution == nullptr || other.distribution == nullptr)
    return one.distribution == other.distribution;
  return one.distribution->temperature == other.distribution->temperature &&
         one.distribution->truncation == other.distribution->truncation;
}

void add_biases(const kernels::Kernels& kernels, const Tensor& logits,
                std::span<const SampleRequest> requests) {
  std::vector<int64_t> cells;
  std::vector<float> values;
  for (int64_t row = 0; row < std::ssize(requests); ++row) {
    for (const auto& [id, value] : requests[row].bias) {
      cells.push_back((row * logits.size(1)) + id);
      values.push_back(value);
    }
  }
  if (!cells.empty()) logits.view(-1).index_add_(0, kernels.upload(cells), kernels.upload(values));
}

// Returns one row's `top_logprobs`: its `count` likeliest ids that are not masked. The kernel gives
// the log-probability of the best id, and the others follow from their differences in logit.
TokenValues find_top_log_probs(const kernels::Kernels& kernels, const Tensor& row,
                               float temperature, int64_t count) {
  if (count == 0) return {};
  const auto [top, where] = row.topk(std::min(count, row.size(1)));
  const std::vector<float> logits = kernels::download<float>(top);
  const std::vector<int64_t> ids = kernels::download<int64_t>(where);
  const auto best = kernels.log_probs(row, temperature, where.select(1, 0)).item<float>();
  TokenValues log_probs;
  for (std::size_t at = 0; at < ids.size() && logits[at] > masked_logit; ++at)
    log_probs.emplace_back(ids[at], best + ((logits[at] - logits[0]) / temperature));
  return log_probs;
}

}  // namespace

Sampler::Sampler(const Model& model, Distribution distribution)
    : kernels_(model.kernels()),
      distribution_(std::move(distribution)),
      projection_(model, distribution_.banned) {}

Tensor Sampler::local_logits(const Tensor& hidden, std::span<const SampleRequest> requests) const {
  const Tensor normed = projection_.final_norm().forward(hidden);
  Tensor logits = projection_.project(normed);
  for (int64_t first = 0, end = 0; first < std::ssize(requests); first = end) {
    const Adapter* adapter = requests[first].adapter;
    while (end < std::ssize(requests) && requests[end].adapter == adapter) ++end;
    if (adapter != nullptr)
      adapter->head_tokens().project(normed.slice(0, first, end), logits.slice(0, first, end));
  }
  return logits;
}

void Sampler::sample_with_same_settings(const Tensor& logits,
                                        std::span<const SampleRequest> requests,
                                        SamplerOutput& output) const {
  const SampleRequest& first = requests.front();
  const Distribution& distribution =
      first.distribution != nullptr ? *first.distribution : distribution_;
  const float temperature = distribution.softmax_temperature();
  const kernels::Truncation truncation = distribution.effective_truncation();
  const bool is_greedy = distribution.temperature == 0;
  // Greedy decoding masks all logits but the largest, in place. A greedy request for `top_logprobs`
  // reports the unmasked distribution, so it needs a copy of the logits from before that.
  const Tensor reported = is_greedy && first.top_logprobs ? logits.clone() : logits;
  if (truncation.is_on()) kernels_.apply_top_k_top_p(logits, temperature, truncation);
  const Tensor ids = kernels_.sample(
      logits, temperature, kernels_.upload(list_field(requests, &SampleRequest::uniform)));
  const Tensor log_probs = kernels_.log_probs(reported, temperature, ids);
  std::ranges::copy(kernels::download<int64_t>(ids), std::back_inserter(output.ids));
  std::ranges::copy(kernels::download<float>(log_probs), std::back_inserter(output.log_probs));
  for (int64_t row = 0; row < logits.size(0); ++row) {
    output.top_logprobs.push_back(find_top_log_probs(kernels_, reported.narrow(0, row, 1),
                                                     temperature, first.top_logprobs.value_or(0)));
  }
}

SamplerOutput Sampler::sample_rows(const Tensor& logits, std::span<const SampleRequest> requests,
                                   bool keep_masks) const {
  if (requests.empty()) return {};
  // ATen's kernels give logits in the weights' type, and bfloat16 would round a small bias away.
  const Tensor scores = logits.to(at::kFloat);
  add_biases(kernels_, scores, requests);
  SamplerOutput output;
  for (auto first = requests.begin(); first != requests.end();) {
    const auto end = std::find_if_not(first, requests.end(),
                                      std::bind_front(have_same_settings, std::cref(*first)));
    sample_with_same_settings(scores.narrow(0, first - requests.begin(), end - first), {first, end},
                              output);
    first = end;
  }
  if (!keep_masks || !distribution_.effective_truncation().is_on()) return output;
  const Tensor kept = scores.gt(masked_logit).cpu();
  for (int64_t row = 0; row < kept.size(0); ++row)
    output.sampling_masks.emplace_back(mask_row(kept, row));
  return output;
}

SamplerOutput Sampler::sample(const Tensor& hidden, std::span<const SampleRequest> requests,
                              bool keep_masks, ActivationCache* activations) const {
  SamplerOutput all;
  for_each_head_chunk(requests, [&](std::span<const SampleRequest> chunk, int64_t) {
    const std::vector<int64_t> rows = list_field(chunk, &SampleRequest::row);
    Tensor logits = local_logits(hidden.index_select(0, kernels_.upload(rows)), chunk);
    if (activations != nullptr) activations->write_logits(rows, logits);
    const Range own = projection_.own_rows(std::ssize(chunk));
    const auto [ids, log_probs, masks, top_logprobs] =
        sample_rows(projection_.gather_own_rows(std::move(logits)),
                    chunk.subspan(own.first, own.size), keep_masks);
    projection_.append_from_all_ranks(
        std::tie(all.ids, all.log_probs, all.sampling_masks, all.top_logprobs), ids, log_probs,
        masks, top_logprobs);
  });
  return all;
}

}  // namespace rollmesh::model
