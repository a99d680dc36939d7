#include <ATen/ops/ones.h>
#include <ATen/ops/randint.h>
#include <ATen/ops/randn.h>

#include "fixtures.h"
#include "kernels/quantization.h"

namespace rollmesh::kernels {
namespace {

using testing::is_close;

class QuantizedKernelsTest : public testing::EachVariant {};
ROLLMESH_ON_EACH_VARIANT(QuantizedKernelsTest);

constexpr std::array formats = {Quantization::int8, Quantization::int4};

// Rows of very different sizes, so that some scales are subnormal in float16.
Parameter make_weight(at::IntArrayRef shape, Quantization format) {
  std::vector<int64_t> rows = shape.vec();
  rows.back() = 1;
  return quantize(at::randn(shape) * (at::randint(0, 4, rows) * -2.5).exp(), format);
}

// Values that rounding to int8 blocks leaves as they are.
Tensor make_inputs(int64_t tokens, int64_t size) {
  return dequantize(quantize(at::randn({tokens, size}), Quantization::int8));
}

// Each output is compared at its own size, since the weights' rows differ in theirs.
::testing::AssertionResult are_columns_close(const Tensor& actual, const Tensor& expected) {
  const Tensor sizes = expected.abs().amax(0) + 1e-12;
  return is_close(actual / sizes, expected / sizes, 1e-4);
}

TEST_P(QuantizedKernelsTest, AProductMatchesTheReferenceAndHasTheSameBitsInAnyBatch) {
  for (const Quantization format : formats) {
    for (const auto& [outputs, inputs] : {std::pair{5, 32}, {83, 96}, {70, 2144}, {170, 352}}) {
      const Parameter weight = make_weight({outputs, inputs}, format);
      const Tensor x = make_inputs(139, inputs);
      const Tensor y = tuned_->linear(x, {weight}, {});
      EXPECT_TRUE(are_columns_close(y, reference_->linear(x, {weight}, {})));
      const testing::Threads threads(3);
      for (const int64_t tokens : {1, 2, 3, 7})
        EXPECT_TRUE(tuned_->linear(x.slice(0, -tokens), {weight}, {}).equal(y.slice(0, -tokens)));
      const WeightAndBias biased = {weight, {at::randn({outputs})}};
      const Tensor sum = tuned_->linear(x, biased, y);
      EXPECT_TRUE(is_close(sum, reference_->linear(x, biased, y)));
      EXPECT_TRUE(tuned_->linear(x.slice(0, -2), biased, y.slice(0, -2)).equal(sum.slice(0, -2)));
    }
  }
}

TEST_P(QuantizedKernelsTest, TheLargestCodesDoNotOverflowAndNanIsNotLost) {
  for (const Quantization format : formats) {
    // In int4, the first value takes the lowest code, and the others the highest.
    const Tensor values = at::ones({3, 64});
    values.select(1, 0).fill_(-1.001);
    const Parameter weight = quantize(values, format);
    for (const float sign : {1.0F, -1.0F}) {
      const Tensor x = at::ones({2, 64}) * sign;
      EXPECT_TRUE(is_close(tuned_->linear(x, {weight}, {}), reference_->linear(x, {weight}, {})));
      x[1][40] = NAN;
      const Tensor y = tuned_->linear(x, {weight}, {});
      EXPECT_TRUE(y[1].isnan().all().item<bool>() && y[0].isfinite().all().item<bool>());
    }
  }
}

TEST_P(QuantizedKernelsTest, TheInputsGradientMatchesTheReference) {
  for (const Quantization format : formats) {
    for (const at::ScalarType dtype : {at::kFloat, at::kBFloat16}) {
      Parameter weight = make_weight({1101, 224}, format).narrow_inputs({32, 160});
      weight.dequantized_dtype = dtype;
      const Tensor x = at::randn({29, 160});
      const Tensor dy = at::randn({29, 1101});
      EXPECT_TRUE(is_close(tuned_->linear_backward(dy, x, {weight}),
                           reference_->linear_backward(dy, x, {weight}),
                           dtype == at::kFloat ? 2e-5 : 1e-2));
    }
  }
}

TEST_P(QuantizedKernelsTest, ExpertsWithAdaptersMatchTheReference) {
  for (const Quantization format : formats) {
    const ExpertWeights weights = {make_weight({5, 200, 96}, format),
                                   at::randn({5, 200}),
                                   {at::randn({5, 4, 96})},
                                   {at::randn({5, 200, 4}) * 0.1},
                                   0.5};
    const ExpertGroups groups = tuned_->group_by_expert(at::randint(-1, 5, {300, 2}, at::kInt), 5);
    const Tensor x = make_inputs(300, 96);
    const Tensor y = tuned_->grouped_linear(x, groups, weights);
    EXPECT_TRUE(is_close(y, reference_->grouped_linear(x, groups, weights)));
    EXPECT_TRUE(is_close(tuned_->grouped_linear_backward(y, x, groups, weights),
                         reference_->grouped_linear_backward(y, x, groups, weights)));
  }
}

}  // namespace
}  // namespace rollmesh::kernels
