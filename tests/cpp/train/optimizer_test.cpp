#include "train/optimizer.h"

#include <cmath>

#include "fixtures.h"

namespace rollmesh::train {
namespace {

using kernels::Parameter;
using testing::flatten;

void fill(const model::Model& model, model::Tensor Parameter::* field, double value) {
  for (const model::Bucket& bucket : model.weights().buckets()) (bucket.own.*field).fill_(value);
}

TEST(OptimizerTest, SmallStepsAddUpUnderBfloat16) {
  for (const char* name : {"auto", "reference"}) {
    const auto model = testing::make_tiny_model(testing::kernels_named(name), {.bfloat16 = true});
    Optimizer optimizer(*model, {.schedule = {.peak = 1e-6}});
    fill(*model, &Parameter::master, 1);
    for (int64_t step = 1; step <= 1000; ++step) {
      fill(*model, &Parameter::grad, 1);
      optimizer.update(step, 1, optimizer.sum_squares());
    }
    EXPECT_LT((flatten(*model, &Parameter::master) - 0.999).abs().max().item<float>(), 2e-5);
  }
}

TEST(OptimizerTest, SkipsAnUpdateWhoseGradientIsNotFinite) {
  const auto train = [](const std::vector<double>& gradients) {
    const auto model = testing::make_tiny_model(testing::kernels_named("auto"));
    Optimizer optimizer(*model, {.schedule = {.peak = 0.1}, .weight_decay = 0.1});
    for (const double gradient : gradients) {
      model->weights().buckets().back().own.grad.add_(gradient);
      EXPECT_EQ(std::isfinite(optimizer.update(1, 1, optimizer.sum_squares())),
                std::isfinite(gradient));
    }
    EXPECT_EQ(model->weights().version(), 2);
    return flatten(*model, &Parameter::master);
  };
  EXPECT_TRUE(train({1, NAN, INFINITY, 2}).equal(train({1, 2})));
}

TEST(OptimizerTest, ReportsTheNormBeforeClipping) {
  const auto model = testing::make_tiny_model(testing::kernels_named("auto"));
  const model::Tensor before = flatten(*model, &Parameter::master);
  fill(*model, &Parameter::grad, 6);
  Optimizer optimizer(
      *model, {.method = OptimizerKind::sgd, .schedule = {.peak = 1}, .max_grad_norm = 0.5});
  EXPECT_NEAR(optimizer.update(1, 2, optimizer.sum_squares()), 3 * std::sqrt(before.numel()), 1e-3);
  EXPECT_NEAR((flatten(*model, &Parameter::master) - before).norm().item<double>(), 0.5, 1e-4);
}

TEST(LrScheduleTest, WarmsUpAndDecays) {
  const auto expect_rates = [](LrDecay decay, const std::vector<double>& rates) {
    const LrSchedule schedule = {.peak = 12, .decay = decay, .warmup_steps = 2, .steps = 5};
    for (int64_t step = 1; step <= 5; ++step)
      EXPECT_NEAR(schedule.rate(step), rates[step - 1], 1e-12);
  };
  expect_rates(LrDecay::constant, {6, 12, 12, 12, 12});
  expect_rates(LrDecay::linear, {6, 12, 12, 8, 4});
  expect_rates(LrDecay::cosine, {6, 12, 12, 9, 3});
}

}  // namespace
}  // namespace rollmesh::train
