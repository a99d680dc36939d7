#include <algorithm>

#include "kernels/gpu/kernels.h"

namespace rollmesh::kernels::gpu {
namespace {

// python/rollmesh/kernels/softmax.py explains blocks and groups. The bits of a log-probability
// depend on the size of a block, so it is not a tile size that could be tuned.
constexpr Constant block = {4096};
constexpr Constant groups = {256};

// A matrix of logits, and the sizes that the kernels take with it.
struct Logits {
  explicit Logits(const Tensor& matrix)
      : values(matrix),
        rows(matrix.size(0)),
        vocabulary(matrix.size(1)),
        stride(matrix.stride(0)),
        blocks(ceil_div(vocabulary, block.value)),
        max_blocks(block_for(blocks, 128)) {
    TORCH_CHECK(matrix.scalar_type() == at::kFloat && (vocabulary == 1 || matrix.stride(1) == 1),
                "the GPU kernels need float32 logits with contiguous rows");
  }

  [[nodiscard]] Grid by_row() const { return {rows}; }
  [[nodiscard]] Grid by_block() const { return {rows, blocks}; }

  Tensor values;
  int64_t rows;
  int64_t vocabulary;
  int64_t stride;
  int64_t blocks;
  Constant max_blocks;
};

// Returns a table with a row for each of `options`, whose columns softmax.py names.
Tensor upload_settings(const Kernels& kernels, std::span<const SamplingOptions> options) {
  constexpr int64_t columns = 4;
  std::vector<double> table;
  for (const auto& [temperature, truncation, uniform] : options)
    table.insert(table.end(), {1 / temperature, real(truncation.top_k), truncation.top_p, uniform});
  return kernels.upload(table).view({std::ssize(options), columns});
}

// `settings` has a row for each row of logits, or one for all. `group_peaks` is optional.
Tensor sum_blocks(const Kernels& kernels, Runtime& runtime, const Logits& logits,
                  const Tensor& settings, const Tensor& group_peaks = {}) {
  const Tensor sums = kernels.empty({logits.rows, logits.blocks, 3}, at::kFloat);
  // Passing None for `group_peaks` would compile the kernel a second time.
  runtime.launch("softmax.sum_blocks", "softmax", logits.by_block(),
                 {{"logits", logits.values},
                  {"settings", settings},
                  {"sums", sums},
                  {"group_peaks", group_peaks.defined() ? group_peaks : sums},
                  {"stride", logits.stride},
                  {"vocabulary", logits.vocabulary},
                  {"settings_stride", settings.size(0) == 1 ? 0 : settings.stride(0)},
                  {"peaks_stride", group_peaks.defined() ? group_peaks.size(1) : 0},
                  {"block", block},
                  {"groups", groups}});
  return sums;
}

// Applies top-k and top-p in place, and returns the bitmaps of the ids that they kept.
Tensor apply_top_k_top_p(const Kernels& kernels, Runtime& runtime, const Logits& logits,
                         const Tensor& settings) {
  const Tensor group_peaks = kernels.empty({logits.rows, logits.blocks * groups.value}, at::kFloat);
  const Tensor sums = sum_blocks(kernels, runtime, logits, settings, group_peaks);
  const Tensor cuts = kernels.empty({logits.rows}, at::kFloat);
  const Tensor first_dropped = kernels.empty({logits.rows}, at::kInt);
  runtime.launch("truncation.find_cut", "search", logits.by_row(),
                 {{"logits", logits.values},
                  {"settings", settings},
                  {"sums", sums},
                  {"group_peaks", group_peaks},
                  {"cuts", cuts},
                  {"first_dropped", first_dropped},
                  {"stride", logits.stride},
                  {"vocabulary", logits.vocabulary},
                  {"peaks_stride", group_peaks.size(1)},
                  {"block", block},
                  {"groups", groups},
                  {"max_blocks", logits.max_blocks}});
  const Tensor bitmaps = kernels.empty({logits.rows, bitmap_words(logits.vocabulary)}, at::kInt);
  runtime.launch("truncation.apply_cut", "softmax", logits.by_block(),
                 {{"logits", logits.values},
                  {"sums", sums},
                  {"cuts", cuts},
                  {"first_dropped", first_dropped},
                  {"bitmaps", bitmaps},
                  {"stride", logits.stride},
                  {"vocabulary", logits.vocabulary},
                  {"block", block}});
  return bitmaps;
}

}  // namespace

SampledTokens Kernels::sample(const Tensor& logits, std::span<const SamplingOptions> options,
                              bool with_bitmaps) const {
  const Logits matrix(logits);
  TORCH_CHECK(std::ssize(options) == matrix.rows, "each row of logits needs its options");
  const Tensor settings = upload_settings(*this, options);
  SampledTokens sampled = {empty({matrix.rows}, at::kLong), empty({matrix.rows}, at::kFloat)};
  if (with_bitmaps ||
      std::ranges::any_of(options, &Truncation::is_on, &SamplingOptions::truncation)) {
    const Tensor bitmaps = apply_top_k_top_p(*this, *runtime_, matrix, settings);
    if (with_bitmaps) sampled.bitmaps = bitmaps;
  }
  runtime_->launch("softmax.sample", "search", matrix.by_row(),
                   {{"logits", logits},
                    {"settings", settings},
                    {"sums", sum_blocks(*this, *runtime_, matrix, settings)},
                    {"ids", sampled.ids},
                    {"log_probs", sampled.log_probs},
                    {"stride", matrix.stride},
                    {"vocabulary", matrix.vocabulary},
                    {"block", block},
                    {"max_blocks", matrix.max_blocks}});
  return sampled;
}

PackedMasks Kernels::pack_masks(const Tensor& bitmaps) const {
  const Tensor rows = bitmaps.contiguous();
  PackedMasks packed = {empty({rows.numel()}, at::kInt), empty({rows.size(0)}, at::kInt)};
  runtime_->launch("masks.measure_masks", "softmax", Grid{rows.size(0)},
                   {{"bitmaps", rows}, {"sizes", packed.sizes}, {"width", rows.size(1)}});
  runtime_->launch("masks.pack_masks", "softmax", Grid{rows.size(0)},
                   {{"bitmaps", rows},
                    {"sizes", packed.sizes},
                    {"packed", packed.words},
                    {"width", rows.size(1)}});
  return packed;
}

void Kernels::apply_masks(const Tensor& logits, const Tensor& words,
                          std::span<const Range> masks) const {
  const Logits matrix(logits);
  TORCH_CHECK(std::ssize(masks) == matrix.rows, "each row of logits needs a range of words");
  if (masks.empty()) return;
  runtime_->launch("masks.apply_masks", "softmax", matrix.by_block(),
                   {{"logits", logits},
                    {"packed", words},
                    {"ranges", upload_ranges(masks)},
                    {"stride", matrix.stride},
                    {"vocabulary", matrix.vocabulary},
                    {"block", block}});
}

TokenScores Kernels::log_probs(const Tensor& logits, float temperature, const Tensor& ids,
                               bool with_entropy) const {
  const Logits matrix(logits);
  const Tensor settings = upload_settings(*this, std::array{SamplingOptions{temperature}});
  TokenScores scores = {empty({matrix.rows}, at::kFloat), empty({matrix.rows}, at::kFloat),
                        empty({matrix.rows, 2}, at::kFloat)};
  runtime_->launch("softmax.score", "softmax", matrix.by_row(),
                   {{"logits", logits},
                    {"sums", sum_blocks(*this, *runtime_, matrix, settings)},
                    {"ids", ids.contiguous()},
                    {"log_probs", scores.log_probs},
                    {"entropies", scores.entropies},
                    {"saved", scores.saved},
                    {"stride", matrix.stride},
                    {"blocks", matrix.blocks},
                    {"scale", 1 / temperature},
                    {"max_blocks", matrix.max_blocks}});
  if (!with_entropy) scores.entropies = Tensor();
  return scores;
}

Tensor Kernels::log_probs_backward(const TokenScores& dy, const Tensor& logits, float temperature,
                                   const Tensor& ids, const TokenScores& y,
                                   at::ScalarType weight_dtype, float logit_cap) const {
  const Logits matrix(logits);
  const Tensor grads = weight_dtype == at::kFloat ? logits : empty(logits.sizes(), weight_dtype);
  runtime_->launch("softmax.score_backward", "softmax", matrix.by_block(),
                   {{"log_prob_grads", dy.log_probs.contiguous()},
                    {"entropy_grads", contiguous(dy.entropies)},
                    {"logits", logits},
                    {"ids", ids.contiguous()},
                    {"entropies", y.entropies},
                    {"saved", y.saved},
                    {"grads", grads},
                    {"stride", matrix.stride},
                    {"grads_stride", grads.stride(0)},
                    {"vocabulary", matrix.vocabulary},
                    {"scale", 1 / temperature},
                    {"inverse_cap", logit_cap == 0 ? 0.0F : 1 / logit_cap},
                    {"block", block}});
  return grads;
}

}  // namespace rollmesh::kernels::gpu
