#include "kernels/kernels.h"

#include <ATen/ops/ones.h>
#include <ATen/ops/randn.h>
#include <ATen/ops/zeros.h>

#include <array>
#include <bit>
#include <tuple>

#include "fixtures.h"
#include "kernels/copy.h"
#include "kernels/rounding.h"

namespace rollmesh::kernels {
namespace {

using testing::is_close;

class KernelsTest : public testing::EachVariant {};
ROLLMESH_ON_EACH_VARIANT(KernelsTest);

Parameter parameter_of(const Tensor& value) {
  // Gradients start from something, since kernels add to them.
  return {.value = value, .master = value, .grad = at::ones(value.sizes())};
}

WeightAndBias affine_of(const Tensor& weight, const Tensor& bias) {
  return {parameter_of(weight), bias.defined() ? parameter_of(bias) : Parameter{}};
}

Tensor rounded(const Tensor& x) { return x.to(at::kBFloat16).to(at::kFloat); }

// Tokens, outputs and inputs: single values, ragged edges, and more than one block each way.
constexpr std::array<std::array<int64_t, 3>, 7> shapes = {{{1, 1, 1},
                                                           {3, 17, 5},
                                                           {16, 48, 64},
                                                           {33, 101, 67},
                                                           {50, 13, 1601},
                                                           {531, 37, 330},
                                                           {19, 1700, 31}}};

TEST_P(KernelsTest, LinearMatchesTheReference) {
  for (const auto [tokens, outputs, inputs] : shapes) {
    for (const int extras : {0, 1, 2, 3}) {
      SCOPED_TRACE(::testing::Message() << tokens << " x " << outputs << " x " << inputs);
      const Tensor x = at::randn({tokens, inputs});
      const Tensor dy = at::randn({tokens, outputs});
      const Tensor weight = at::randn({outputs, inputs});
      const Tensor bias = extras % 2 == 1 ? at::randn({outputs}) : Tensor();
      const Tensor skip = extras >= 2 ? at::randn({tokens, outputs}) : Tensor();
      const WeightAndBias ours = affine_of(weight, bias);
      const WeightAndBias theirs = affine_of(weight, bias);
      EXPECT_TRUE(is_close(tuned_->linear(x, ours, skip), reference_->linear(x, theirs, skip)));
      EXPECT_TRUE(is_close(tuned_->linear_backward(dy, x, ours),
                           reference_->linear_backward(dy, x, theirs)));
      EXPECT_TRUE(is_close(ours.weight.grad, theirs.weight.grad));
      EXPECT_TRUE(!bias.defined() || is_close(ours.bias.grad, theirs.bias.grad));
    }
  }
}

TEST_P(KernelsTest, Bfloat16LinearRoundsItsFactorsAndSumsInFloat32) {
  for (const auto [tokens, outputs, inputs] : shapes) {
    SCOPED_TRACE(::testing::Message() << tokens << " x " << outputs << " x " << inputs);
    const Tensor x = at::randn({tokens, inputs});
    const Tensor dy = at::randn({tokens, outputs});
    const Tensor weight = at::randn({outputs, inputs});
    const WeightAndBias ours = affine_of(weight.to(at::kBFloat16), {});
    const WeightAndBias theirs = affine_of(rounded(weight), {});
    EXPECT_TRUE(is_close(tuned_->linear(x, ours, {}), reference_->linear(rounded(x), theirs, {})));
    EXPECT_TRUE(is_close(tuned_->linear_backward(dy, x, ours),
                         reference_->linear_backward(rounded(dy), rounded(x), theirs)));
    EXPECT_TRUE(is_close(ours.weight.grad, theirs.weight.grad));
  }
}

TEST_P(KernelsTest, LinearHasTheSameBitsInAnyBatchOnAnyThreads) {
  for (const at::ScalarType dtype : {at::kFloat, at::kBFloat16}) {
    const Tensor x = at::randn({211, 1601});
    const Tensor dy = at::randn({211, 101});
    const Tensor weight = at::randn({101, 1601}).to(dtype);
    const WeightAndBias first = affine_of(weight, at::randn({101}));
    const Tensor y = tuned_->linear(x, first, {});
    const Tensor dx = tuned_->linear_backward(dy, x, first);
    for (const int count : {1, 3, 7}) {
      const testing::Threads threads(count);
      const WeightAndBias again = affine_of(weight, first.bias.value);
      EXPECT_TRUE(tuned_->linear_backward(dy, x, again).equal(dx));
      EXPECT_TRUE(again.weight.grad.equal(first.weight.grad));
      for (const int64_t tokens : {1, 9, 32, 50}) {
        EXPECT_TRUE(tuned_->linear(x.narrow(0, count, tokens), again, {})
                        .equal(y.narrow(0, count, tokens)));
      }
    }
  }
}

TEST_P(KernelsTest, ThreadsThatHelpEachOtherAddTheBlocksOfASumInOrder) {
  // Every product is several blocks deep, and has few chunks of rows, so that helpers catch up.
  const Tensor x = at::randn({2000, 20});
  const Tensor dy = at::randn({2000, 200});
  const Tensor weight = at::randn({200, 20});
  const Tensor wide = at::randn({200, 5000});
  const auto run = [&](int count) {
    const testing::Threads threads(count);
    const WeightAndBias affine = affine_of(weight, {});
    std::ignore = tuned_->linear_backward(dy, x, affine);
    return std::pair(affine.weight.grad,
                     tuned_->linear(wide.narrow(0, 0, 9), affine_of(wide, {}), {}));
  };
  const auto [grad, y] = run(1);
  for (int round = 0; round < 5; ++round) {
    const auto [helped_grad, helped_y] = run(2);
    EXPECT_TRUE(helped_grad.equal(grad) && helped_y.equal(y));
  }
}

TEST_P(KernelsTest, NormsMatchTheReference) {
  for (const bool centered : {false, true}) {
    // The second is a view of some heads, as in a query norm.
    for (const Tensor& x : {at::randn({300, 70}) + 3, at::randn({9, 5, 6}).narrow(1, 1, 3)}) {
      const NormOptions kind = {.centered = centered, .epsilon = 1e-5F};
      const Tensor weight = at::randn({x.size(-1)});
      const Tensor bias = centered ? at::randn({x.size(-1)}) : Tensor();
      const Tensor dy = at::randn(x.sizes());
      const Tensor skip = x.dim() == 2 ? at::randn(x.sizes()) : Tensor();
      const WeightAndBias ours = affine_of(weight, bias);
      const WeightAndBias theirs = affine_of(weight, bias);
      EXPECT_TRUE(is_close(tuned_->norm(x, ours, kind), reference_->norm(x, theirs, kind)));
      EXPECT_TRUE(is_close(tuned_->norm_backward(dy, x, ours, kind, skip),
                           reference_->norm_backward(dy, x, theirs, kind, skip)));
      EXPECT_TRUE(is_close(ours.weight.grad, theirs.weight.grad));
      EXPECT_TRUE(!centered || is_close(ours.bias.grad, theirs.bias.grad));
    }
  }
}

TEST_P(KernelsTest, ActivationsMatchTheReferenceOnLargeInputsToo) {
  for (const ActivationOptions kind :
       {ActivationOptions{.gated = true}, ActivationOptions{.linear = 1.6F, .cubic = 0.07F}}) {
    for (const double scale : {2.0, 200.0}) {
      const Tensor x = at::randn({40, 74}) * scale;
      const Tensor y = reference_->activate(x, kind);
      const Tensor dy = at::randn(y.sizes());
      EXPECT_TRUE(is_close(tuned_->activate(x, kind), y));
      EXPECT_TRUE(is_close(tuned_->activate_backward(dy, x, kind),
                           reference_->activate_backward(dy, x, kind)));
    }
  }
}

TEST_P(KernelsTest, RotationMatchesTheReference) {
  const Tensor x = at::randn({11, 7, 38}).narrow(1, 2, 4);
  const Tensor angles = at::randn({11, 19});
  EXPECT_TRUE(is_close(tuned_->apply_rope(x, angles.cos(), angles.sin()),
                       reference_->apply_rope(x, angles.cos(), angles.sin())));
}

TEST_P(KernelsTest, OptimizerMatchesTheReference) {
  const OptimizerStep step = {.gradient_scale = 0.5F,
                              .decay = 0.9F,
                              .rate = 0.1F,
                              .mean_weight = 0.1F,
                              .square_weight = 0.001F,
                              .square_scale = 3,
                              .epsilon = 1e-8F};
  const Tensor start = at::randn({4, 131, 257});
  EXPECT_TRUE(is_close(tuned_->sum_squares(start[0]), reference_->sum_squares(start[0])));
  for (const bool has_moments : {false, true}) {
    const auto run = [&](const Kernels& kernels) {
      Tensor state = start.clone();
      const Parameter parameter = {
          .value = state[0].to(at::kBFloat16), .master = state[0], .grad = state[1]};
      kernels.optimizer_step(
          parameter, has_moments ? AdamMoments{state[2], state[3].abs_()} : AdamMoments{}, step);
      const Tensor rounded = parameter.value.clone().zero_();
      copy_weights(rounded, parameter.master);
      EXPECT_TRUE(parameter.value.equal(rounded));
      EXPECT_FALSE(parameter.grad.any().item<bool>());
      return state;
    };
    EXPECT_TRUE(is_close(run(*tuned_), run(*reference_)));
  }
}

TEST(RoundingTest, KeepsOnAverageAChangeThatIsFarSmallerThanAStep) {
  const Tensor start = at::randn({700, 900}).to(at::kBFloat16).to(at::kFloat).t();
  const Tensor rounded = at::zeros(start.sizes(), at::kBFloat16);
  copy_weights(rounded, start);
  EXPECT_TRUE(rounded.to(at::kFloat).equal(start));

  const Tensor change = start * at::randn(start.sizes()) * 2e-4;
  const Tensor moved = start + change;
  const auto share_kept = [&](const Tensor& weights) {
    return (((weights - start) * change).sum() / change.square().sum()).item<double>();
  };
  copy_weights(rounded, moved);
  EXPECT_EQ(share_kept(moved.to(at::kBFloat16)), 0);
  EXPECT_NEAR(share_kept(rounded), 1, 0.05);
  EXPECT_TRUE((rounded - moved).abs().le(moved.abs() / 128).all().item<bool>());
}

TEST(RoundingTest, LeavesWhatIsNotFinite) {
  const Tensor values = at::tensor({std::bit_cast<float>(0x7fffffffU), -INFINITY});
  const Tensor rounded = at::zeros({2}, at::kBFloat16);
  copy_weights(rounded, values);
  EXPECT_TRUE(std::isnan(rounded[0].item<float>()));
  EXPECT_EQ(rounded[1].item<float>(), -INFINITY);
}

TEST(CopyTest, WritesItsRowsAndNothingElseAtAnyAlignment) {
  const Tensor from = at::randn({300, 190}).to(at::kBFloat16);
  for (const int64_t columns : {1, 31, 32, 150}) {
    const Tensor actual = at::zeros({300, 171}, at::kBFloat16);
    const Tensor expected = actual.clone();
    expected.narrow(1, 5, columns).copy_(from.narrow(1, 2, columns));
    copy_non_temporal(actual.narrow(1, 5, columns), from.narrow(1, 2, columns));
    EXPECT_TRUE(actual.equal(expected));
  }
}

}  // namespace
}  // namespace rollmesh::kernels
