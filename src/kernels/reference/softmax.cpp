#include <ATen/ops/arange.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/where.h>

#include <limits>

#include "kernels/reference/entropy.h"
#include "kernels/reference/kernels.h"

// None of these functions reads a tensor's values on the host, so none of them waits for a GPU.
namespace rollmesh::kernels::reference {
namespace {

constexpr float masked_logit = -std::numeric_limits<float>::infinity();
constexpr int64_t word_bits = 32;

Tensor scale_by_temperature(const Tensor& logits, float temperature) {
  return logits.to(at::kFloat) / temperature;
}

void apply_top_k_top_p(const Tensor& logits, float temperature, Truncation truncation) {
  auto [sorted, ids] = logits.sort(/*stable=*/std::optional(true), -1, /*descending=*/true);
  if (truncation.top_k > 0) sorted.slice(-1, truncation.top_k).fill_(masked_logit);
  if (truncation.top_p < 1) {
    const Tensor probs = scale_by_temperature(sorted, temperature).softmax(-1);
    const Tensor cumulative = probs.cumsum(-1, at::kDouble);
    // Over a large vocabulary, the float32 probabilities add up to more than 1, by enough to cost a
    // token.
    sorted.masked_fill_(cumulative - probs >= truncation.top_p * cumulative.slice(-1, -1),
                        masked_logit);
  }
  logits.scatter_(-1, ids, sorted);
}

Tensor invert_cdf(const Tensor& logits, float temperature, const Tensor& uniforms) {
  const Tensor probs = scale_by_temperature(logits, temperature).softmax(-1);
  const Tensor cumulative = probs.cumsum(-1, at::kDouble);
  const Tensor target = uniforms.unsqueeze(1) * cumulative.slice(-1, -1);
  // A parallel cumsum may rise by a rounding error at a token of probability 0, so such tokens are
  // excluded explicitly.
  return (cumulative > target).logical_and(probs > 0).to(at::kByte).argmax(-1);
}

Tensor gather_log_probs(const Tensor& logits, float temperature, const Tensor& ids) {
  return scale_by_temperature(logits, temperature)
      .log_softmax(-1)
      .gather(-1, ids.unsqueeze(1))
      .squeeze(1);
}

// The numbers 0 to `count` - 1, on the device of `like`.
Tensor count_up(int64_t count, const Tensor& like, at::ScalarType dtype) {
  return at::arange(count, like.options().dtype(dtype));
}

// Converts booleans [tokens, vocabulary] to bitmaps.
Tensor to_bitmaps(const Tensor& kept) {
  const int64_t words = bitmap_words(kept.size(1));
  return at::constant_pad_nd(kept.to(at::kInt), {0, (words * word_bits) - kept.size(1)})
      .view({kept.size(0), words, word_bits})
      .bitwise_left_shift(count_up(word_bits, kept, at::kInt))
      .sum(-1, /*keepdim=*/false, at::kInt);
}

// Converts bitmaps to booleans [tokens, 32 * words].
Tensor from_bitmaps(const Tensor& bitmaps) {
  return bitmaps.unsqueeze(2)
      .bitwise_right_shift(count_up(word_bits, bitmaps, at::kInt))
      .bitwise_and_(1)
      .to(at::kBool)
      .flatten(1);
}

// The derivative of the cap at each capped logit. That of a masked logit is 0.
Tensor cap_slopes(const Tensor& logits, float cap) {
  return (logits.to(at::kFloat) / cap).square_().neg_().add_(1).clamp_min_(0);
}

}  // namespace

void Kernels::cap_logits(const Tensor& logits, float cap) const {
  logits.copy_((logits.to(at::kFloat) / cap).tanh_().mul_(cap));
}

SampledTokens Kernels::sample(const Tensor& logits, std::span<const SamplingOptions> options,
                              bool with_bitmaps) const {
  std::vector<double> row_uniforms;
  for (const SamplingOptions& row : options) row_uniforms.push_back(row.uniform);
  const Tensor uniforms = upload(row_uniforms);
  SampledTokens sampled = {empty(uniforms.sizes(), at::kLong), empty(uniforms.sizes(), at::kFloat)};
  // Each run of rows with the same settings is sampled together.
  for (int64_t first = 0, end = 0; first < std::ssize(options); first = end) {
    const float temperature = options[first].temperature;
    const Truncation truncation = options[first].truncation;
    while (end < std::ssize(options) && options[end].temperature == temperature &&
           options[end].truncation == truncation)
      ++end;
    const Tensor rows = logits.slice(0, first, end);
    if (truncation.is_on()) apply_top_k_top_p(rows, temperature, truncation);
    const Tensor ids = invert_cdf(rows, temperature, uniforms.slice(0, first, end));
    sampled.ids.slice(0, first, end).copy_(ids);
    sampled.log_probs.slice(0, first, end).copy_(gather_log_probs(rows, temperature, ids));
  }
  if (with_bitmaps) sampled.bitmaps = to_bitmaps(logits > masked_logit);
  return sampled;
}

PackedMasks Kernels::pack_masks(const Tensor& bitmaps) const {
  const int64_t width = bitmaps.size(1);
  const Tensor kept = from_bitmaps(bitmaps);
  const Tensor sizes = kept.sum(1).clamp_max_(width);
  const Tensor starts = (sizes.cumsum(0) - sizes).unsqueeze(1);
  const Tensor is_bitmap = sizes.eq(width).unsqueeze(1);
  // Every value that the result has no place for goes to one spare word at its end.
  const int64_t spare = bitmaps.numel();
  const Tensor words = empty({spare + 1}, at::kInt).zero_();
  const auto place = [&](const Tensor& is_placed, const Tensor& offsets, const Tensor& values) {
    words.scatter_(0, at::where(is_placed, starts + offsets, spare).flatten(), values.flatten());
  };
  place(is_bitmap, count_up(width, words, at::kLong), bitmaps);
  place(kept.logical_and(is_bitmap.logical_not()), kept.cumsum(1) - 1,
        count_up(kept.size(1), words, at::kInt).expand_as(kept));
  return {words.narrow(0, 0, spare), sizes.to(at::kInt)};
}

void Kernels::apply_masks(const Tensor& logits, const Tensor& words,
                          std::span<const Range> masks) const {
  if (masks.empty() || words.numel() == 0) return;
  const int64_t vocabulary = logits.size(1);
  const int64_t width = bitmap_words(vocabulary);
  const Tensor ranges = upload_ranges(masks);
  const Tensor sizes = ranges.narrow(1, 1, 1);
  // Each row gets `width` words, because a list repeats its last id.
  const Tensor offsets = count_up(width, words, at::kLong).minimum(sizes - 1);
  const Tensor own = words.take((ranges.narrow(1, 0, 1) + offsets).clamp_min_(0));
  const Tensor listed = empty(logits.sizes(), at::kBool)
                            .zero_()
                            .scatter_(1, own.to(at::kLong).clamp_(0, vocabulary - 1), true);
  const Tensor kept =
      at::where(sizes.eq(width), from_bitmaps(own).narrow(1, 0, vocabulary), listed);
  logits.masked_fill_(kept.logical_or_(sizes.eq(0)).logical_not_(), masked_logit);
}

TokenScores Kernels::log_probs(const Tensor& logits, float temperature, const Tensor& ids,
                               bool with_entropy) const {
  const Tensor y = gather_log_probs(logits, temperature, ids);
  return with_entropy ? add_entropies(y, logits, temperature) : TokenScores{y};
}

Tensor Kernels::log_probs_backward(const TokenScores& dy, const Tensor& logits, float temperature,
                                   const Tensor& ids, const TokenScores& y,
                                   at::ScalarType /*weight_dtype*/, float logit_cap) const {
  const Tensor scaled_grad = dy.log_probs.unsqueeze(1) / temperature;
  // Each row gets one addend, so `scatter_add_` is deterministic on a GPU too.
  const Tensor grad = add_entropy_grad(scale_by_temperature(logits, temperature)
                                           .softmax(-1)
                                           .mul_(-scaled_grad)
                                           .scatter_add_(-1, ids.unsqueeze(1), scaled_grad),
                                       dy, y);
  return logit_cap == 0 ? grad : grad.mul_(cap_slopes(logits, logit_cap));
}

}  // namespace rollmesh::kernels::reference
