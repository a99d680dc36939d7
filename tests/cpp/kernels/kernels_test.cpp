#include "kernels/kernels.h"

#include <ATen/ops/ones.h>
#include <ATen/ops/randn.h>
#include <ATen/ops/tensor.h>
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

Parameter make_parameter(const Tensor& value) {
  // The gradient starts at 1, to check that the kernels accumulate into it and do not overwrite it.
  return {.value = value, .master = value, .grad = at::ones(value.sizes())};
}

WeightAndBias make_params(const Tensor& weight, const Tensor& bias) {
  return {make_parameter(weight), bias.defined() ? make_parameter(bias) : Parameter{}};
}

Tensor rounded(const Tensor& x) { return x.to(at::kBFloat16).to(at::kFloat); }

// Each shape is {tokens, outputs, inputs}. They cover single elements, partial tiles, and several
// GEMM blocks along each axis.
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
      const Tensor residual = extras >= 2 ? at::randn({tokens, outputs}) : Tensor();
      const WeightAndBias tuned_params = make_params(weight, bias);
      const WeightAndBias reference_params = make_params(weight, bias);
      EXPECT_TRUE(is_close(tuned_->linear(x, tuned_params, residual),
                           reference_->linear(x, reference_params, residual)));
      EXPECT_TRUE(is_close(tuned_->linear_backward(dy, x, tuned_params),
                           reference_->linear_backward(dy, x, reference_params)));
      EXPECT_TRUE(is_close(tuned_params.weight.grad, reference_params.weight.grad));
      EXPECT_TRUE(!bias.defined() || is_close(tuned_params.bias.grad, reference_params.bias.grad));
    }
  }
}

TEST_P(KernelsTest, Bfloat16LinearRoundsItsOperandsAndSumsInFloat32) {
  for (const auto [tokens, outputs, inputs] : shapes) {
    SCOPED_TRACE(::testing::Message() << tokens << " x " << outputs << " x " << inputs);
    const Tensor x = at::randn({tokens, inputs});
    const Tensor dy = at::randn({tokens, outputs});
    const Tensor weight = at::randn({outputs, inputs});
    const WeightAndBias tuned_params = make_params(weight.to(at::kBFloat16), {});
    const WeightAndBias reference_params = make_params(rounded(weight), {});
    EXPECT_TRUE(is_close(tuned_->linear(x, tuned_params, {}),
                         reference_->linear(rounded(x), reference_params, {})));
    EXPECT_TRUE(is_close(tuned_->linear_backward(dy, x, tuned_params),
                         reference_->linear_backward(rounded(dy), rounded(x), reference_params)));
    EXPECT_TRUE(is_close(tuned_params.weight.grad, reference_params.weight.grad));
  }
}

TEST_P(KernelsTest, LinearIsBitwiseEqualForAnyBatchAndThreadCount) {
  for (const at::ScalarType dtype : {at::kFloat, at::kBFloat16}) {
    const Tensor x = at::randn({211, 1601});
    const Tensor dy = at::randn({211, 101});
    const Tensor weight = at::randn({101, 1601}).to(dtype);
    const WeightAndBias first = make_params(weight, at::randn({101}));
    const Tensor y = tuned_->linear(x, first, {});
    const Tensor dx = tuned_->linear_backward(dy, x, first);
    for (const int count : {1, 3, 7}) {
      const testing::Threads threads(count);
      const WeightAndBias again = make_params(weight, first.bias.value);
      EXPECT_TRUE(tuned_->linear_backward(dy, x, again).equal(dx));
      EXPECT_TRUE(again.weight.grad.equal(first.weight.grad));
      for (const int64_t tokens : {1, 9, 32, 50}) {
        EXPECT_TRUE(tuned_->linear(x.narrow(0, count, tokens), again, {})
                        .equal(y.narrow(0, count, tokens)));
      }
    }
  }
}

TEST_P(KernelsTest, DecodingAFewTokensGivesTheBitsOfALargeBatch) {
  // The outputs are whole vectors, as the skinny matmul needs. The inputs are shorter than a cache
  // line, odd, not whole vectors, whole pages of memory, and several blocks deep.
  for (const at::ScalarType dtype : {at::kFloat, at::kBFloat16}) {
    for (const int64_t inputs : {6, 33, 38, 64, 2048, 3210}) {
      const Tensor x = at::randn({150, inputs});
      const Tensor residual = at::randn({150, 112});
      const WeightAndBias params = {{at::randn({112, inputs}).to(dtype)}};
      const Tensor y = tuned_->linear(x, params, residual);
      for (const int64_t tokens : {1, 2, 3, 4, 8, 21}) {
        EXPECT_TRUE(tuned_->linear(x.slice(0, -tokens), params, residual.slice(0, -tokens))
                        .equal(y.slice(0, -tokens)))
            << tokens << " x " << inputs << " in " << dtype;
      }
    }
  }
}

TEST_P(KernelsTest, LinearAddsABiasAndAResidualToAnyNumberOfTokens) {
  const WeightAndBias params = {{at::randn({300, 8})}, {at::randn({300})}};
  EXPECT_EQ(tuned_->linear(at::randn({0, 8}), params, {}).numel(), 0);
  const Tensor x = at::randn({333, 8});
  const Tensor residual = at::randn({333, 300});
  EXPECT_TRUE(
      is_close(tuned_->linear(x, params, residual), reference_->linear(x, params, residual)));
}

TEST_P(KernelsTest, AChunkedLinearHasTheBitsOfItsChunksAddedInOrder) {
  constexpr std::array<Range, 4> chunks = {{{0, 33}, {33, 96}, {129, 7}, {136, 64}}};
  for (const at::ScalarType dtype : {at::kFloat, at::kBFloat16}) {
    for (const int64_t tokens : {1, 2, 19, 531}) {
      const Tensor x = at::randn({tokens, 200});
      const Tensor residual = at::randn({tokens, 112});
      const WeightAndBias params = {{at::randn({112, 200}).to(dtype)}, {at::randn({112})}};
      const auto multiply = [&](Range chunk, const Parameter& bias, const Tensor& addend) {
        return tuned_->linear(x.narrow(1, chunk.first, chunk.size),
                              {params.weight.narrow_inputs(chunk), bias}, addend);
      };
      const Tensor sum = multiply(chunks.front(), params.bias, residual);
      for (const Range chunk : std::span(chunks).subspan(1)) sum.add_(multiply(chunk, {}, {}));
      EXPECT_TRUE(tuned_->chunked_linear(x, params, residual, chunks).equal(sum)) << tokens;
    }
  }
  constexpr std::array<Range, 2> long_chunks = {{{0, 32}, {32, 1600}}};
  EXPECT_FALSE(tuned_->chunked_linear(at::ones({1, 1632}), {{at::ones({1, 1632})}}, {}, long_chunks)
                   .defined());
}

TEST_P(KernelsTest, AServedAdapterAddsToItsOwnRowsWhatTrainingAddsToThem) {
  const Tensor x = at::randn({21, 40});
  const WeightAndBias params = {{at::randn({56, 40})}};
  const LowRank lora = {at::randn({6, 40}), at::randn({56, 3}), {32, 24}, 0.7F};
  const Tensor adapted = tuned_->fused_linear(x, params, {.lora = lora});
  EXPECT_TRUE(is_close(adapted, reference_->fused_linear(x, params, {.lora = lora})));
  const Tensor expected = tuned_->linear(x, params, {});
  const Tensor y = expected.clone();
  expected.narrow(0, 5, 2).copy_(adapted.narrow(0, 5, 2));
  tuned_->add_adapters(x, y, {{lora}, {{5, 2}}});
  EXPECT_TRUE(y.equal(expected));
}

TEST_P(KernelsTest, ThreadsThatShareAGemmPartitionAddItsDepthBlocksInOrder) {
  // The GEMMs have several depth blocks and few chunks of rows, so a thread that joins another's
  // partition has to wait for the previous depth block.
  const Tensor x = at::randn({2000, 20});
  const Tensor dy = at::randn({2000, 200});
  const Tensor weight = at::randn({200, 20});
  const Tensor wide = at::randn({200, 5000});
  const auto run = [&](int count) {
    const testing::Threads threads(count);
    const WeightAndBias params = make_params(weight, {});
    std::ignore = tuned_->linear_backward(dy, x, params);
    return std::pair(params.weight.grad,
                     tuned_->linear(wide.narrow(0, 0, 60), make_params(wide, {}), {}));
  };
  const auto [grad, y] = run(1);
  for (int round = 0; round < 5; ++round) {
    const auto [shared_grad, shared_y] = run(2);
    EXPECT_TRUE(shared_grad.equal(grad) && shared_y.equal(y));
  }
}

TEST_P(KernelsTest, NormsMatchTheReference) {
  for (const bool centered : {false, true}) {
    // The second input is a strided view of some heads, as in QK-norm.
    for (const Tensor& x : {at::randn({300, 70}) + 3, at::randn({9, 5, 6}).narrow(1, 1, 3)}) {
      const NormOptions options = {.centered = centered, .epsilon = 1e-5F};
      const Tensor weight = at::randn({x.size(-1)});
      const Tensor bias = centered ? at::randn({x.size(-1)}) : Tensor();
      const Tensor dy = at::randn(x.sizes());
      const Tensor residual_grad = x.dim() == 2 ? at::randn(x.sizes()) : Tensor();
      const WeightAndBias tuned_params = make_params(weight, bias);
      const WeightAndBias reference_params = make_params(weight, bias);
      EXPECT_TRUE(is_close(tuned_->norm(x, tuned_params, options),
                           reference_->norm(x, reference_params, options)));
      EXPECT_TRUE(
          is_close(tuned_->norm_backward(dy, x, tuned_params, options, residual_grad),
                   reference_->norm_backward(dy, x, reference_params, options, residual_grad)));
      EXPECT_TRUE(is_close(tuned_params.weight.grad, reference_params.weight.grad));
      EXPECT_TRUE(!centered || is_close(tuned_params.bias.grad, reference_params.bias.grad));
    }
  }
}

TEST_P(KernelsTest, ActivationsMatchTheReferenceOnLargeInputsToo) {
  for (const ActivationOptions options :
       {ActivationOptions{.gated = true}, ActivationOptions{.linear = 1.6F, .cubic = 0.07F}}) {
    for (const double scale : {2.0, 200.0}) {
      const Tensor x = at::randn({40, 74}) * scale;
      const Tensor y = reference_->activate(x, options);
      const Tensor dy = at::randn(y.sizes());
      EXPECT_TRUE(is_close(tuned_->activate(x, options), y));
      EXPECT_TRUE(is_close(tuned_->activate_backward(dy, x, options),
                           reference_->activate_backward(dy, x, options)));
    }
  }
}

TEST_P(KernelsTest, RopeMatchesTheReference) {
  const Tensor x = at::randn({11, 7, 38}).narrow(1, 2, 4);
  for (const int64_t pairs : {19, 5}) {
    const Tensor angles = at::randn({11, pairs});
    for (const bool is_interleaved : {false, true}) {
      const RopeTable rope = {angles.cos(), angles.sin(), is_interleaved};
      EXPECT_TRUE(is_close(tuned_->apply_rope(x, rope), reference_->apply_rope(x, rope)));
    }
  }
}

TEST_P(KernelsTest, AGateMatchesTheReferenceAndIgnoresAValuesPlace) {
  const Tensor x = at::randn({11, 3, 38});
  const Tensor gates = (at::randn({11, 3, 76}) * 50).narrow(2, 38, 38);
  const Tensor y = tuned_->sigmoid_gate(x, gates);
  EXPECT_TRUE(is_close(y, reference_->sigmoid_gate(x, gates)));
  EXPECT_TRUE(tuned_->sigmoid_gate(x.slice(2, 7), gates.slice(2, 7)).equal(y.slice(2, 7)));
}

TEST_P(KernelsTest, OptimizerMatchesTheReference) {
  const OptimizerStep step = {.gradient_scale = 0.5F,
                              .decay_factor = 0.9F,
                              .step_size = 0.1F,
                              .one_minus_beta1 = 0.1F,
                              .one_minus_beta2 = 0.001F,
                              .denominator_scale = 3,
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

TEST(RoundingTest, PreservesOnAverageAnUpdateFarBelowBfloat16Precision) {
  const Tensor start = at::randn({700, 900}).to(at::kBFloat16).to(at::kFloat).t();
  const Tensor rounded = at::zeros(start.sizes(), at::kBFloat16);
  copy_weights(rounded, start);
  EXPECT_TRUE(rounded.to(at::kFloat).equal(start));

  const Tensor change = start * at::randn(start.sizes()) * 2e-4;
  const Tensor moved = start + change;
  const auto fraction_kept = [&](const Tensor& weights) {
    return (((weights - start) * change).sum() / change.square().sum()).item<double>();
  };
  copy_weights(rounded, moved);
  EXPECT_EQ(fraction_kept(moved.to(at::kBFloat16)), 0);
  EXPECT_NEAR(fraction_kept(rounded), 1, 0.05);
  EXPECT_TRUE((rounded - moved).abs().le(moved.abs() / 128).all().item<bool>());
}

TEST(RoundingTest, PreservesNanAndInfinity) {
  const Tensor values = at::tensor({std::bit_cast<float>(0x7fffffffU), -INFINITY});
  const Tensor rounded = at::zeros({2}, at::kBFloat16);
  copy_weights(rounded, values);
  EXPECT_TRUE(std::isnan(rounded[0].item<float>()));
  EXPECT_EQ(rounded[1].item<float>(), -INFINITY);
}

TEST(CopyTest, NonTemporalCopyWritesOnlyItsDestinationAtAnyAlignment) {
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
