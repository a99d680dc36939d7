#include "model/heads/logit_processors.h"

#include <ATen/ops/where.h>

#include <algorithm>
#include <cmath>

namespace rollmesh::model {

void apply_repetition_penalties(const kernels::Kernels& kernels, const Tensor& logits,
                                std::span<const SampleRequest> requests) {
  std::vector<int64_t> cells;
  std::vector<float> penalties;
  for (int64_t row = 0; row < std::ssize(requests); ++row) {
    for (const int64_t id : requests[row].repeated) cells.push_back((row * logits.size(1)) + id);
    penalties.resize(cells.size(), requests[row].repetition_penalty);
  }
  if (cells.empty()) return;
  const Tensor places = kernels.upload(cells);
  const Tensor factors = kernels.upload(penalties);
  const Tensor values = logits.view(-1).index_select(0, places);
  logits.view(-1).index_copy_(0, places, at::where(values > 0, values / factors, values * factors));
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
  // No cell comes twice, so `index_add_` is deterministic on a GPU too.
  if (!cells.empty()) logits.view(-1).index_add_(0, kernels.upload(cells), kernels.upload(values));
}

void keep_allowed_ids(const kernels::Kernels& kernels, const Tensor& logits,
                      std::span<const SampleRequest> requests) {
  std::vector<int32_t> words;
  std::vector<Range> masks;
  for (const SampleRequest& request : requests) {
    masks.push_back({std::ssize(words), std::ssize(request.allowed)});
    words.insert(words.end(), request.allowed.begin(), request.allowed.end());
  }
  if (!words.empty()) kernels.apply_masks(logits, kernels.upload(words), masks);
}

void apply_min_p(const kernels::Kernels& kernels, const Tensor& logits,
                 std::span<const Distribution* const> distributions) {
  if (std::ranges::none_of(distributions, [](const auto* each) { return each->min_p > 0; })) return;
  // The distance below the largest logit at which each row is cut. It is infinite without min-p.
  std::vector<float> margins;
  for (const Distribution* each : distributions)
    margins.push_back(-each->softmax_temperature() * std::log(each->min_p));
  const Tensor cuts = logits.amax(1) - kernels.upload(margins);
  logits.masked_fill_(logits < cuts.unsqueeze(1), masked_logit);
}

}  // namespace rollmesh::model
