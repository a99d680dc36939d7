#include "model/heads/sampler.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/stack.h>

#include <algorithm>
#include <bit>
#include <map>
#include <utility>

#include "model/heads/logit_processors.h"

namespace rollmesh::model {
namespace {

// The requests for `top_logprobs` that have the same temperature and count.
struct TopRequests {
  std::vector<int64_t> rows;
  Tensor device_rows;
  Tensor logits;  // a copy of the rows whose distribution is reported
};

void write_given_ids(const kernels::Kernels& kernels, const Tensor& ids,
                     std::span<const SampleRequest> requests) {
  std::vector<int64_t> rows;
  std::vector<int64_t> given;
  for (int64_t row = 0; row < std::ssize(requests); ++row) {
    if (const std::optional<int64_t>& id = requests[row].given_id) {
      rows.push_back(row);
      given.push_back(*id);
    }
  }
  if (!rows.empty()) ids.index_copy_(0, kernels.upload(rows), kernels.upload(given));
}

// Interleaves ids and log-probabilities of shape [rows, count], as int32 words [rows, 2 * count].
Tensor pack_pairs(const Tensor& ids, const Tensor& log_probs) {
  return at::stack({ids.to(at::kInt), log_probs.view(at::kInt)}, 2).flatten(1);
}

// Returns each row's `count` likeliest ids with their log-probabilities, as `pack_pairs` does. The
// kernel gives the log-probability of the best id, and the others follow from their differences in
// logit.
Tensor find_top_log_probs(const kernels::Kernels& kernels, const Tensor& logits, float temperature,
                          int64_t count) {
  const auto [top, ids] = logits.topk(count);
  const Tensor best =
      kernels.log_probs(logits, temperature, ids.select(1, 0), /*with_entropy=*/false).log_probs;
  return pack_pairs(ids, best.unsqueeze(1) + ((top - top.narrow(1, 0, 1)) / temperature));
}

// Reads the pairs of `pack_pairs`, up to the first id that is masked.
TokenValues read_top_log_probs(std::span<const int32_t> pairs) {
  TokenValues log_probs;
  for (; !pairs.empty() && std::bit_cast<float>(pairs[1]) > masked_logit; pairs = pairs.subspan(2))
    log_probs.emplace_back(pairs[0], std::bit_cast<float>(pairs[1]));
  return log_probs;
}

// Concatenates tensors, without a copy if there is only one.
Tensor join_tensors(const std::vector<Tensor>& parts) {
  return parts.size() == 1 ? parts.front() : at::cat(parts);
}

}  // namespace

SamplerOutput PendingSamples::wait() {
  SamplerOutput output;
  if (chunks_.empty()) return output;
  const Tensor& results = results_.wait();
  std::span<const int32_t> unread(results.const_data_ptr<int32_t>(), results.numel());
  const auto read = [&](int64_t count) {
    return std::exchange(unread, unread.subspan(count)).first(count);
  };
  for (const Chunk& chunk : std::exchange(chunks_, {})) {
    for (int64_t request = 0; request < chunk.requests; ++request) {
      output.ids.push_back(read(1).front());
      output.log_probs.push_back(std::bit_cast<float>(read(1).front()));
      output.top_logprobs.push_back(read_top_log_probs(read(2 * chunk.top_count)));
    }
    if (!chunk.mask_words.defined()) continue;
    const std::span<const int32_t> sizes = read(chunk.requests);
    masks_->collect(chunk.mask_words, sizes, read(chunk.sent_words), output.sampling_masks);
  }
  return output;
}

Sampler::Sampler(const Model& model, Distribution distribution)
    : kernels_(model.kernels()),
      distribution_(std::move(distribution)),
      projection_(model, distribution_.banned),
      vocabulary_(model.spec().vocabulary()) {}

Tensor Sampler::local_logits(const Tensor& hidden, std::span<const SampleRequest> requests) const {
  const Tensor normed = projection_.normalize(hidden);
  Tensor logits = projection_.project(normed);
  for (int64_t first = 0, end = 0; first < std::ssize(requests); first = end) {
    const Adapter* adapter = requests[first].adapter;
    while (end < std::ssize(requests) && requests[end].adapter == adapter) ++end;
    if (adapter != nullptr)
      adapter->head_tokens().project(normed.slice(0, first, end), logits.slice(0, first, end));
  }
  return logits;
}

Sampler::SampledRows Sampler::sample_rows(const Tensor& logits,
                                          std::span<const SampleRequest> requests,
                                          int64_t top_count, bool with_bitmaps) const {
  // ATen's kernels give logits in the weights' type, and bfloat16 would round a small bias away.
  const Tensor scores = logits.to(at::kFloat);
  apply_repetition_penalties(kernels_, scores, requests);
  add_biases(kernels_, scores, requests);
  keep_allowed_ids(kernels_, scores, requests);
  std::vector<kernels::SamplingOptions> options;
  std::vector<const Distribution*> distributions;
  std::map<std::pair<float, int64_t>, TopRequests> tops;  // by temperature and count
  for (const SampleRequest& request : requests) {
    const Distribution& distribution = *distributions.emplace_back(&distribution_of(request));
    if (request.top_logprobs && (*request.top_logprobs > 0 || distribution.temperature == 0)) {
      tops[{distribution.temperature, std::min(*request.top_logprobs, top_count)}].rows.push_back(
          std::ssize(options));
    }
    options.push_back(
        {distribution.softmax_temperature(), distribution.effective_truncation(), request.uniform});
  }
  // Greedy decoding masks all logits but the largest, in place. A greedy request for `top_logprobs`
  // reports the unmasked distribution, so it needs a copy of the logits from before that.
  for (auto& [settings, top] : tops) {
    top.device_rows = kernels_.upload(top.rows);
    if (settings.first == 0) top.logits = scores.index_select(0, top.device_rows);
  }
  apply_min_p(kernels_, scores, distributions);
  const kernels::SampledTokens sampled = kernels_.sample(scores, options, with_bitmaps);
  write_given_ids(kernels_, sampled.ids, requests);

  Tensor top_pairs;
  if (top_count > 0) {
    top_pairs = kernels_.empty({scores.size(0), 2 * top_count}, at::kFloat)
                    .fill_(masked_logit)
                    .view(at::kInt);
  }
  for (const auto& [settings, top] : tops) {
    const auto [temperature, count] = settings;
    const bool is_greedy = temperature == 0;
    const Tensor reported = is_greedy ? top.logits : scores.index_select(0, top.device_rows);
    if (is_greedy) {
      const Tensor ids = sampled.ids.index_select(0, top.device_rows);
      sampled.log_probs.index_copy_(
          0, top.device_rows,
          kernels_.log_probs(reported, 1, ids, /*with_entropy=*/false).log_probs);
    }
    if (count == 0) continue;
    top_pairs.narrow(1, 0, 2 * count)
        .index_copy_(0, top.device_rows,
                     find_top_log_probs(kernels_, reported, is_greedy ? 1 : temperature, count));
  }
  const Tensor pairs = pack_pairs(sampled.ids.unsqueeze(1), sampled.log_probs.unsqueeze(1));
  return {top_count > 0 ? at::cat({pairs, top_pairs}, 1) : pairs, sampled.bitmaps};
}

PendingSamples Sampler::launch(const Tensor& hidden, std::span<const SampleRequest> requests,
                               bool keep_masks, ActivationCache* activations) const {
  PendingSamples pending;
  pending.masks_ = &masks_;
  if (requests.empty()) {
    pending.ids_ = kernels_.empty({0}, at::kLong);
    return pending;
  }
  const bool with_masks =
      keep_masks && std::ranges::any_of(requests, [&](const SampleRequest& each) {
        return !each.allowed.empty() || distribution_of(each).is_truncated();
      });
  std::vector<Tensor> ids;
  std::vector<Tensor> results;
  for_each_head_chunk(kernels_, requests, [&](std::span<const SampleRequest> part, int64_t) {
    const std::vector<int64_t> rows = list_field(part, &SampleRequest::row);
    Tensor logits = local_logits(hidden.index_select(0, kernels_.upload(rows)), part);
    if (activations != nullptr) activations->write_logits(rows, logits);

    int64_t top_count = 0;
    for (const SampleRequest& request : part)
      top_count = std::clamp(request.top_logprobs.value_or(0), top_count, vocabulary_);
    PendingSamples::Chunk chunk = {std::ssize(part), top_count};
    const Range own = projection_.own_rows(chunk.requests);
    const SampledRows sampled =
        sample_rows(projection_.gather_own_rows(std::move(logits)),
                    part.subspan(own.first, own.size), top_count, with_masks);
    const Tensor all = projection_.all_gather_rows(sampled.results, chunk.requests);
    ids.push_back(all.select(1, 0));
    results.push_back(all.flatten());
    if (with_masks) {
      const kernels::PackedMasks packed =
          kernels_.pack_masks(projection_.all_gather_rows(sampled.bitmaps, chunk.requests));
      chunk.mask_words = packed.words;
      chunk.sent_words = masks_.words_to_send(packed);
      results.insert(results.end(), {packed.sizes, packed.words.narrow(0, 0, chunk.sent_words)});
    }
    pending.chunks_.push_back(std::move(chunk));
  });
  pending.results_ = kernels::Download(join_tensors(results));
  pending.ids_ = join_tensors(ids).to(at::kLong);
  return pending;
}

}  // namespace rollmesh::model
