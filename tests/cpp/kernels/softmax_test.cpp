#include <ATen/ops/linspace.h>
#include <ATen/ops/randint.h>
#include <ATen/ops/randn.h>
#include <ATen/ops/tensor.h>
#include <ATen/ops/zeros.h>

#include <cmath>

#include "fixtures.h"

namespace rollmesh::kernels {
namespace {

using testing::is_close;

class SoftmaxTest : public testing::EachVariant {};
ROLLMESH_ON_EACH_VARIANT(SoftmaxTest);

Tensor row_of(const std::vector<float>& values) { return at::tensor(values).unsqueeze(0); }

// A boolean mask of the tokens that top-k and top-p keep.
Tensor kept_mask(const Kernels& kernels, const Tensor& logits, float temperature,
                 Truncation truncation) {
  const Tensor copy = logits.clone();
  std::ignore = kernels.sample(
      copy, std::vector(copy.size(0), SamplingOptions{temperature, truncation}), false);
  return copy.isfinite();
}

TEST_P(SoftmaxTest, LogProbsMatchTheReference) {
  Tensor logits = at::randn({9, 1301}) * 5;
  logits.narrow(1, 400, 700).fill_(-INFINITY);
  const Tensor ids = at::randint(400, {9}, at::kLong);
  const TokenScores dy = {at::randn({9}), at::randn({9})};
  const TokenScores actual = tuned_->log_probs(logits, 0.7F, ids, true);
  const TokenScores expected = reference_->log_probs(logits, 0.7F, ids, true);
  EXPECT_TRUE(is_close(actual.log_probs, expected.log_probs, 1e-6));
  EXPECT_TRUE(
      is_close(tuned_->log_probs_backward(dy, logits.clone(), 0.7F, ids, actual, at::kFloat, 0),
               reference_->log_probs_backward(dy, logits, 0.7F, ids, expected, at::kFloat, 0)));
}

TEST_P(SoftmaxTest, CappedLogitsAndTheirGradientMatchTheReference) {
  const Tensor logits = at::randn({9, 1301}) * 5;
  const Tensor capped = logits.clone();
  tuned_->cap_logits(capped, 4);
  reference_->cap_logits(logits, 4);
  EXPECT_TRUE(capped.allclose(logits, 1e-6, 0));

  logits.narrow(1, 400, 700).fill_(-INFINITY);
  const Tensor ids = at::randint(400, {9}, at::kLong);
  const TokenScores dy = {at::randn({9}), at::randn({9})};
  const auto differentiate = [&](const Kernels& kernels) {
    const TokenScores scores = kernels.log_probs(logits, 0.7F, ids, true);
    return kernels.log_probs_backward(dy, logits.clone(), 0.7F, ids, scores, at::kFloat, 4);
  };
  EXPECT_TRUE(is_close(differentiate(*tuned_), differentiate(*reference_)));
}

TEST_P(SoftmaxTest, LogProbsIncludeTheTemperature) {
  for (const auto& kernels : {tuned_, reference_}) {
    const TokenScores scores =
        kernels->log_probs(row_of({1, 0}), 0.5F, at::zeros({1}, at::kLong), false);
    EXPECT_NEAR(scores.log_probs.item<float>(), -0.126928, 1e-6);
  }
}

TEST_P(SoftmaxTest, LogProbsAreRenormalisedAfterTopK) {
  const std::vector<SamplingOptions> options = {{.truncation = {.top_k = 2}}};
  for (const auto& kernels : {tuned_, reference_}) {
    const SampledTokens sampled = kernels->sample(row_of({0.5F, 0.3F, 0.2F}).log(), options, false);
    EXPECT_NEAR(sampled.log_probs.exp().item<float>(), 0.5 / 0.8, 1e-6);
  }
}

TEST_P(SoftmaxTest, PackedMasksMaskTheSameIdsInOtherLogits) {
  // A bitmap has 41 words, so 40 ids are the longest list.
  std::vector<SamplingOptions> options;
  for (const int64_t top_k : {1, 41, 40, 0, 7, 900}) options.push_back({.truncation = {top_k}});
  for (const auto& kernels : {tuned_, reference_}) {
    const Tensor logits = at::randn({6, 1301});
    const PackedMasks packed = kernels->pack_masks(kernels->sample(logits, options, true).bitmaps);
    ASSERT_EQ(download<int64_t>(packed.sizes), (std::vector<int64_t>{1, 41, 40, 41, 7, 41}));
    const Tensor others = at::randn({7, 1301});
    const std::vector<Range> masks = {{0, 1}, {1, 41}, {42, 40}, {82, 41}, {123, 7}, {130, 41}, {}};
    kernels->apply_masks(others, packed.words, masks);
    EXPECT_TRUE(others.narrow(0, 0, 6).isfinite().equal(logits.isfinite()));
    EXPECT_TRUE(others[6].isfinite().all().item<bool>());
  }
}

TEST_P(SoftmaxTest, TopKAndTopPMatchTheReference) {
  // The second input is rounded to integers, so it has many ties.
  for (const Tensor& logits : {at::randn({20, 1301}) * 3, (at::randn({20, 1301}) * 3).round()}) {
    for (const Truncation truncation :
         {Truncation{1, 1}, {40, 1}, {5000, 1}, {0, 1e-9}, {0, 0.6}, {0, 0.95}, {50, 0.8}}) {
      EXPECT_TRUE(kept_mask(*tuned_, logits, 0.8F, truncation)
                      .equal(kept_mask(*reference_, logits, 0.8F, truncation)))
          << truncation.top_k << ", " << truncation.top_p;
    }
  }
}

TEST_P(SoftmaxTest, TopKAndTopPKeepTheLowerIdOfTiedLogits) {
  for (const auto& kernels : {tuned_, reference_}) {
    for (const Truncation truncation : {Truncation{.top_k = 2}, {.top_p = 0.5}}) {
      EXPECT_TRUE(kept_mask(*kernels, row_of({-9, 1, 1, 1}), 1, truncation)
                      .equal(row_of({0, 1, 1, 0}) > 0));
    }
  }
}

TEST_P(SoftmaxTest, EvenlySpacedUniformsSampleEachIdInProportionToItsProbability) {
  constexpr int64_t samples = 4000;
  Tensor logits = at::randn({1, 1100}) * 3;
  logits.narrow(1, 0, 3).fill_(-INFINITY);
  logits.narrow(1, 1000, 100).fill_(-INFINITY);
  std::vector<SamplingOptions> options;
  for (const double uniform :
       download<double>(at::linspace(0, std::nextafter(1.0, 0.0), samples, at::kDouble)))
    options.push_back({.temperature = 1.3F, .uniform = uniform});
  const Tensor probs = (logits[0] / 1.3).softmax(0);
  for (const auto& kernels : {tuned_, reference_}) {
    const Tensor counts =
        kernels->sample(logits.repeat({samples, 1}), options, false).ids.bincount({}, 1100);
    EXPECT_LT((counts - probs * samples).abs().max().item<float>(), 1.1);
    EXPECT_EQ(counts.masked_select(probs == 0).sum().item<int64_t>(), 0);
  }
}

}  // namespace
}  // namespace rollmesh::kernels
