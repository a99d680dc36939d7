#include <ATen/ops/ones.h>
#include <ATen/ops/randint.h>
#include <ATen/ops/randn.h>
#include <ATen/ops/tensor.h>

#include <array>

#include "fixtures.h"
#include "kernels/reference/differentiate.h"

namespace rollmesh::kernels {
namespace {

using testing::is_close;

class ExpertKernelsTest : public testing::EachVariant {};
ROLLMESH_ON_EACH_VARIANT(ExpertKernelsTest);

std::vector<RouterLayer> list_routers(int64_t experts) {
  const Tensor bias = at::randn({experts}) * 0.3;
  return {{{.top_k = 3}},
          {{.top_k = 1, .renormalizes = false}},
          {{.top_k = experts}, {}, {.value = at::randn({experts}), .grad = at::ones({experts})}},
          {{.top_k = 4, .is_sigmoid = true, .scale = 2.5, .groups = 7, .top_groups = 2}, bias},
          {{.top_k = 2, .is_sigmoid = true, .renormalizes = false}, bias}};
}

TEST_P(ExpertKernelsTest, RoutesMatchTheReferenceEvenAmongEqualLogits) {
  const Tensor random = at::randn({300, 21}) * 3;
  for (const Tensor& logits : {random, random.sign()}) {
    for (const RouterLayer& router : list_routers(21)) {
      const Routes routes = tuned_->route(logits, router);
      const Routes expected = reference_->route(logits, router);
      EXPECT_TRUE(routes.choices.equal(expected.choices));
      EXPECT_TRUE(is_close(routes.weights, expected.weights));
      EXPECT_TRUE(
          tuned_->route(logits.slice(0, 299), router).weights[0].equal(routes.weights[299]));
    }
  }
  const Routes tied = tuned_->route(at::tensor({0.F, 1.F, 2.F, 1.F, 1.F}).view({1, 5}), {{3}});
  EXPECT_EQ(download<int>(tied.choices), (std::vector{2, 1, 3}));
}

TEST_P(ExpertKernelsTest, LogitsThatAreNotNumbersStillGetDistinctExperts) {
  for (const RouterLayer& router : list_routers(21)) {
    const Tensor choices = tuned_->route(at::ones({1, 21}) * NAN, router).choices;
    EXPECT_EQ(choices.flatten().bincount().max().item<int>(), 1);
    EXPECT_LT(choices.max().item<int>(), 21);
  }
}

TEST_P(ExpertKernelsTest, TheRoutersBackwardPassMatchesAutograd) {
  const Tensor logits = at::randn({9, 21});
  for (const RouterLayer& router : list_routers(21)) {
    const Routes routes = tuned_->route(logits, router);
    const Tensor dy = at::randn(routes.weights.sizes());
    const Parameter& scales = router.expert_scales;
    const std::vector<Tensor> expected = reference::differentiate(
        dy, {logits, scales.value.defined() ? scales.value : at::ones({21})},
        [&](const auto& inputs) {
          return reference_->route(inputs[0], {router.options, router.selection_bias, {inputs[1]}})
              .weights;
        });
    EXPECT_TRUE(is_close(tuned_->route_backward(dy, logits, routes.choices, router), expected[0]));
    EXPECT_TRUE(!scales.grad.defined() || is_close(scales.grad - 1, expected[1]));
  }
}

struct GroupedShape {
  int64_t tokens;
  int64_t slots;
  int64_t experts;
  int64_t outputs;
  int64_t inputs;
  int64_t rank;
};

// These cover unused experts, the skinny matmul, several blocks of rows and of outputs, and the
// layer with one input that stands for a bias.
constexpr std::array<GroupedShape, 6> grouped_shapes = {{{1, 2, 9, 5, 3, 0},
                                                         {12, 2, 6, 96, 67, 4},
                                                         {40, 3, 11, 33, 1, 0},
                                                         {600, 2, 1, 37, 53, 3},
                                                         {30, 1, 12, 1601, 20, 2},
                                                         {25, 2, 2, 7, 1601, 0}}};

ExpertWeights make_expert_weights(const GroupedShape& shape, at::ScalarType dtype) {
  at::manual_seed(1);
  const auto make = [&](int64_t rows, int64_t columns) {
    const Tensor value = at::randn({shape.experts, rows, columns}).to(at::kBFloat16).to(dtype);
    return Parameter{.value = value, .grad = at::ones(value.sizes())};
  };
  ExpertWeights weights = {make(shape.outputs, shape.inputs),
                           at::randn({shape.experts, shape.outputs})};
  if (shape.rank == 0) return weights;
  return {weights.weight, weights.bias, make(shape.rank, shape.inputs),
          make(shape.outputs, shape.rank), 0.5};
}

// Returns the output, and then the gradients of the input and of the weights.
std::vector<Tensor> run_grouped(const Kernels& kernels, const GroupedShape& shape,
                                at::ScalarType dtype) {
  const ExpertWeights weights = make_expert_weights(shape, dtype);
  const Tensor choices = at::randint(-1, shape.experts, {shape.tokens, shape.slots}, at::kInt);
  const ExpertGroups groups = kernels.group_by_expert(choices, shape.experts);
  const Tensor x = at::randn({shape.tokens, shape.inputs});
  const Tensor y = kernels.grouped_linear(x, groups, weights);
  std::vector<Tensor> results = {
      groups.order,
      groups.starts,
      y,
      kernels.combine(y, at::randn(choices.sizes()), at::randn({shape.tokens, shape.outputs})),
      kernels.grouped_linear_backward(at::randn(y.sizes()), x, groups, weights),
      weights.weight.grad};
  if (shape.rank > 0) results.insert(results.end(), {weights.lora_a.grad, weights.lora_b.grad});
  return results;
}

TEST_P(ExpertKernelsTest, GroupedProductsMatchTheReferenceWithAnyNumberOfThreads) {
  for (const GroupedShape& shape : grouped_shapes) {
    const std::vector<Tensor> expected = run_grouped(*reference_, shape, at::kFloat);
    for (const at::ScalarType dtype : {at::kFloat, at::kBFloat16}) {
      const auto run = [&](int count) {
        const testing::Threads threads(count);
        return run_grouped(*tuned_, shape, dtype);
      };
      const std::vector<Tensor> alone = run(1);
      const std::vector<Tensor> together = run(3);
      for (std::size_t index = 0; index < expected.size(); ++index) {
        SCOPED_TRACE(::testing::Message() << shape.tokens << " tokens, result " << index);
        EXPECT_TRUE(is_close(alone[index], expected[index],
                             index < 2 || dtype == at::kFloat ? 2e-5 : 2e-2));
        EXPECT_TRUE(together[index].equal(alone[index]));
      }
    }
  }
}

TEST_P(ExpertKernelsTest, ATokensProductsHaveTheSameBitsInAnyBatch) {
  constexpr GroupedShape shape = {150, 2, 2, 96, 1601, 4};
  for (const at::ScalarType dtype : {at::kFloat, at::kBFloat16}) {
    const ExpertWeights weights = make_expert_weights(shape, dtype);
    const Tensor choices = at::randint(shape.experts, {shape.tokens, shape.slots}, at::kInt);
    const Tensor x = at::randn({shape.tokens, shape.inputs});
    const auto multiply = [&](int64_t first) {
      return tuned_->grouped_linear(x.slice(0, first),
                                    tuned_->group_by_expert(choices.slice(0, first), shape.experts),
                                    weights);
    };
    const Tensor all = multiply(0);
    for (const int64_t first : {130, 146, 149})
      EXPECT_TRUE(multiply(first).equal(all.slice(0, first * shape.slots))) << first;
  }
}

TEST_P(ExpertKernelsTest, TheClampedActivationMatchesTheReference) {
  const ActivationOptions options = {.linear = 1.702, .gated = true, .limit = 1.25};
  const Tensor x = at::randn({5, 74}) * 2;
  const Tensor dy = at::randn({5, 37});
  EXPECT_TRUE(is_close(tuned_->activate(x, options), reference_->activate(x, options)));
  EXPECT_TRUE(is_close(tuned_->activate_backward(dy, x, options),
                       reference_->activate_backward(dy, x, options)));
}

}  // namespace
}  // namespace rollmesh::kernels
