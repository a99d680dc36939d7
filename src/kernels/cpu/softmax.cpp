#include <ATen/ops/empty.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <limits>

#include "kernels/cpu/kernels.h"
#include "kernels/cpu/parallel.h"
#include "kernels/cpu/token_rows.h"
#include "kernels/reference/entropy.h"

namespace rollmesh::kernels::cpu {
namespace {

constexpr float masked_logit = -std::numeric_limits<float>::infinity();
constexpr int64_t word_bits = 32;

// The softmax's denominator is summed in float32 over blocks of this many token ids. The blocks'
// sums are then added in order, in float64.
constexpr int64_t ids_per_block = 512;

// The softmax of one row of logits. A token's "weight" is its unnormalised probability,
// exp((logit - max logit) / temperature), and `total` is the sum of all weights.
class RowSoftmax {
 public:
  RowSoftmax(const SimdVariant& variant, std::span<float> logits, float temperature)
      : variant_(variant),
        logits_(logits),
        scale_(1 / temperature),
        max_logit_(variant.row_max(logits.data(), std::ssize(logits))) {
    for (int64_t first = 0; first < std::ssize(logits); first += ids_per_block) {
      total_ += compute_block_weights(first, nullptr);
      cumulative_.push_back(total_);
    }
  }

  [[nodiscard]] float log_prob(int64_t id) const {
    return static_cast<float>(((logits_[id] - max_logit_) * scale_) - std::log(total_));
  }

  // Inverse-CDF sampling: finds the block in which the cumulative weight passes uniform * total,
  // then the token within that block.
  [[nodiscard]] int64_t sample(double uniform) const {
    const double target = uniform * total_;
    const auto block = std::ranges::upper_bound(cumulative_, target);
    // No block matches if the logits hold NaN. The caller sees that in the log-probability.
    if (block == cumulative_.end()) return 0;
    const int64_t first = (block - cumulative_.begin()) * ids_per_block;
    std::array<float, ids_per_block> weights{};
    compute_block_weights(first, weights.data());
    double sum = first == 0 ? 0 : *std::prev(block);
    int64_t sampled = first;
    // This sum is rounded differently from the block's sum and may never pass the target. The
    // result is then the block's last token with a nonzero probability.
    for (int64_t at = 0; at < ids_per_block && sum <= target; ++at) {
      sum += weights[at];
      if (weights[at] > 0) sampled = first + at;
    }
    return sampled;
  }

  // Overwrites the logits with the gradient of grad * log_prob(id).
  void log_prob_backward(int64_t id, float grad) const {
    const float scaled_grad = grad * scale_;
    variant_.exp_and_sum(logits_.data(), std::ssize(logits_), max_logit_, scale_,
                         static_cast<float>(-scaled_grad / total_), logits_.data());
    logits_[id] += scaled_grad;
  }

  [[nodiscard]] double total() const { return total_; }
  [[nodiscard]] double weight(float logit) const { return std::exp((logit - max_logit_) * scale_); }
  [[nodiscard]] double logit(double weight) const {
    return max_logit_ + (std::log(weight) / scale_);
  }

 private:
  // Returns the sum of the weights of the block that starts at id `first`, and writes the weights
  // too unless `weights` is null.
  float compute_block_weights(int64_t first, float* weights) const {
    const int64_t size = std::min(ids_per_block, std::ssize(logits_) - first);
    return variant_.exp_and_sum(&logits_[first], size, max_logit_, scale_, 1, weights);
  }

  const SimdVariant& variant_;
  std::span<float> logits_;
  float scale_;
  float max_logit_;
  double total_ = 0;
  std::vector<double> cumulative_;  // the running total after each block
};

// The derivative of the cap at each capped logit, or nothing if there is no cap. The derivative at
// a masked logit is 0.
std::vector<float> list_cap_slopes(std::span<const float> logits, float cap) {
  if (cap == 0) return {};
  std::vector<float> slopes(logits.size());
  std::ranges::transform(logits, slopes.begin(), [inverse = 1 / cap](float logit) {
    return std::max(0.0F, 1 - ((logit * inverse) * (logit * inverse)));
  });
  return slopes;
}

struct Candidate {
  float logit;
  int64_t id;
};

bool ranks_before(const Candidate& a, const Candidate& b) {
  return a.logit > b.logit || (a.logit == b.logit && a.id < b.id);
}

// Masks every token that `ranks_before` orders after `last`. NaN logits are kept, so that they show
// in the log-probability.
void mask_ranked_after(const SimdVariant& variant, std::span<float> logits, const Candidate& last) {
  const int64_t after = last.id + 1;
  variant.mask_below(logits.data(), after, last.logit, /*masks_equal=*/false);
  variant.mask_below(logits.data() + after, std::ssize(logits) - after, last.logit,
                     /*masks_equal=*/true);
}

// Masks all but the k best tokens in one pass, pruning the candidates whenever there are 2k.
void keep_top_k(const SimdVariant& variant, std::span<float> logits, int64_t k) {
  std::vector<Candidate> best;
  float threshold = masked_logit;
  const auto prune = [&] {
    std::nth_element(best.begin(), best.begin() + k - 1, best.end(), ranks_before);
    best.resize(k);
    threshold = best.back().logit;
  };
  constexpr int64_t block = 128;  // most blocks of this many ids have no candidate
  for (int64_t first = 0; first < std::ssize(logits); first += block) {
    const int64_t end = std::min(first + block, std::ssize(logits));
    if (variant.row_max(&logits[first], end - first) <= threshold) continue;
    for (int64_t id = first; id < end; ++id) {
      if (logits[id] > threshold) best.push_back({logits[id], id});
      if (std::ssize(best) == 2 * k) prune();
    }
  }
  if (std::ssize(best) < k) return;
  prune();
  mask_ranked_after(variant, logits, best.back());
}

// Masks all tokens after the one at which the cumulative probability reaches p. That token is found
// by bisection in linear time. Sorting would be slow, since a flat distribution keeps most tokens.
void keep_top_p(const SimdVariant& variant, std::span<float> logits, const RowSoftmax& softmax,
                double p) {
  // The tokens below this logit have a total probability under 1 - p, so none of them can be kept.
  const double threshold =
      softmax.logit((1 - p) * softmax.total() / static_cast<double>(2 * logits.size()));
  std::vector<Candidate> candidates;
  for (int64_t id = 0; id < std::ssize(logits); ++id) {
    if (logits[id] >= threshold) candidates.push_back({logits[id], id});
  }
  if (candidates.empty()) return;
  double missing = p * softmax.total();
  std::span<Candidate> undecided = candidates;
  while (undecided.size() > 1) {
    const auto middle = undecided.begin() + (std::ssize(undecided) / 2);
    std::nth_element(undecided.begin(), middle, undecided.end(), ranks_before);
    double mass = 0;
    for (const Candidate& candidate : std::span(undecided.begin(), middle))
      mass += softmax.weight(candidate.logit);
    if (mass >= missing) {
      undecided = {undecided.begin(), middle};
    } else {
      missing -= mass;
      undecided = {middle, undecided.end()};
    }
  }
  mask_ranked_after(variant, logits, undecided.front());
}

// The words of a contiguous int32 tensor, as unsigned numbers.
std::span<std::uint32_t> words_of(const Tensor& tensor) {
  TORCH_CHECK(tensor.is_contiguous(), "a mask's words must be contiguous");
  return {reinterpret_cast<std::uint32_t*>(tensor.data_ptr<int32_t>()),
          static_cast<std::size_t>(tensor.numel())};
}

void write_bitmap(std::span<const float> logits, std::span<std::uint32_t> bitmap) {
  for (int64_t first = 0; first < std::ssize(logits); first += word_bits) {
    const auto bits = static_cast<std::uint32_t>(std::min(word_bits, std::ssize(logits) - first));
    std::uint32_t word = 0;
    for (std::uint32_t bit = 0; bit < bits; ++bit)
      word |= (logits[first + bit] > masked_logit ? 1U : 0U) << bit;
    bitmap[first / word_bits] = word;
  }
}

// Writes a bitmap's mask to `packed` in its compact form, and returns its size.
int32_t pack_mask(std::span<const std::uint32_t> bitmap, std::span<std::uint32_t> packed) {
  std::size_t size = 0;
  for (std::size_t at = 0; at < bitmap.size() && size < bitmap.size(); ++at) {
    for (std::uint32_t word = bitmap[at]; word != 0 && size < bitmap.size(); word &= word - 1)
      packed[size++] = (at * word_bits) + std::countr_zero(word);
  }
  if (size == bitmap.size()) std::ranges::copy(bitmap, packed.begin());
  return static_cast<int32_t>(size);
}

void apply_bitmap(std::span<float> logits, std::span<const std::uint32_t> bitmap) {
  for (std::size_t id = 0; id < logits.size(); ++id) {
    const bool is_kept = ((bitmap[id / word_bits] >> (id % word_bits)) & 1U) != 0;
    logits[id] = is_kept ? logits[id] : masked_logit;
  }
}

// The list may come from another process, so ids that are out of order or range are ignored.
void apply_list(std::span<float> logits, std::span<const std::uint32_t> ids) {
  std::size_t next = 0;
  for (const std::uint32_t id : ids) {
    if (id < next || id >= logits.size()) continue;
    std::ranges::fill(logits.subspan(next, id - next), masked_logit);
    next = id + 1;
  }
  std::ranges::fill(logits.subspan(next), masked_logit);
}

template <class Body>
void for_each_token(const Tensor& logits, const Body& body) {
  const TokenRows rows(logits);
  parallel_for(rows.count(), [&](int64_t row) { body(row, std::span(rows[row], rows.size())); });
}

}  // namespace

void Kernels::cap_logits(const Tensor& logits, float cap) const {
  for_each_token(logits, [&](int64_t, std::span<float> values) {
    variant_.soft_cap(values.data(), std::ssize(values), cap);
  });
}

SampledTokens Kernels::sample(const Tensor& logits, std::span<const SamplingOptions> options,
                              bool with_bitmaps) const {
  const int64_t rows = logits.size(0);
  const int64_t width = bitmap_words(logits.size(1));
  SampledTokens sampled = {at::empty({rows}, at::kLong), at::empty({rows}, at::kFloat),
                           with_bitmaps ? empty({rows, width}, at::kInt) : Tensor()};
  auto ids = sampled.ids.accessor<int64_t, 1>();
  auto log_probs = sampled.log_probs.accessor<float, 1>();
  for_each_token(logits, [&](int64_t row, std::span<float> values) {
    const auto& [temperature, truncation, uniform] = options[row];
    if (truncation.top_k > 0 && truncation.top_k < std::ssize(values))
      keep_top_k(variant_, values, truncation.top_k);
    if (truncation.top_p < 1)
      keep_top_p(variant_, values, RowSoftmax(variant_, values, temperature), truncation.top_p);
    const RowSoftmax softmax(variant_, values, temperature);
    ids[row] = softmax.sample(uniform);
    log_probs[row] = softmax.log_prob(ids[row]);
    if (with_bitmaps) write_bitmap(values, words_of(sampled.bitmaps).subspan(row * width, width));
  });
  return sampled;
}

PackedMasks Kernels::pack_masks(const Tensor& bitmaps) const {
  const int64_t width = bitmaps.size(1);
  PackedMasks packed = {empty({bitmaps.numel()}, at::kInt), at::empty({bitmaps.size(0)}, at::kInt)};
  auto sizes = packed.sizes.accessor<int32_t, 1>();
  std::span<std::uint32_t> unused = words_of(packed.words);
  for (int64_t row = 0; row < bitmaps.size(0); ++row) {
    sizes[row] = pack_mask(words_of(bitmaps).subspan(row * width, width), unused);
    unused = unused.subspan(sizes[row]);
  }
  return packed;
}

void Kernels::apply_masks(const Tensor& logits, const Tensor& words,
                          std::span<const Range> masks) const {
  const std::span<const std::uint32_t> all = words_of(words);
  for_each_token(logits, [&](int64_t row, std::span<float> values) {
    const auto mask = all.subspan(masks[row].first, masks[row].size);
    if (std::ssize(mask) == bitmap_words(std::ssize(values))) {
      apply_bitmap(values, mask);
    } else if (!mask.empty()) {
      apply_list(values, mask);
    }
  });
}

TokenScores Kernels::log_probs(const Tensor& logits, float temperature, const Tensor& ids,
                               bool with_entropy) const {
  const Tensor y = at::empty({logits.size(0)}, at::kFloat);
  auto results = y.accessor<float, 1>();
  const auto chosen = ids.accessor<int64_t, 1>();
  for_each_token(logits, [&](int64_t row, std::span<float> values) {
    results[row] = RowSoftmax(variant_, values, temperature).log_prob(chosen[row]);
  });
  return with_entropy ? reference::add_entropies(y, logits, temperature) : TokenScores{y};
}

Tensor Kernels::log_probs_backward(const TokenScores& dy, const Tensor& logits, float temperature,
                                   const Tensor& ids, const TokenScores& y,
                                   at::ScalarType /*weight_dtype*/, float logit_cap) const {
  const auto grads = dy.log_probs.accessor<float, 1>();
  const auto chosen = ids.accessor<int64_t, 1>();
  for_each_token(logits, [&](int64_t row, std::span<float> values) {
    const std::vector<float> slopes = list_cap_slopes(values, logit_cap);
    RowSoftmax(variant_, values, temperature).log_prob_backward(chosen[row], grads[row]);
    std::ranges::transform(slopes, values, values.begin(), std::multiplies());
    if (dy.entropies.defined() && !slopes.empty()) {
      float* const saved = TokenRows(y.saved)[row];
      std::ranges::transform(slopes, std::span(saved, slopes.size()), saved, std::multiplies());
    }
  });
  return reference::add_entropy_grad(logits, dy, y);
}

}  // namespace rollmesh::kernels::cpu
