#include "planner/cost_model.h"

#include <gtest/gtest.h>

#include "planner/problems.h"

namespace rollmesh::planner {
namespace {

// A device on which only arithmetic and the transfer of bytes take time.
class CostModelTest : public ::testing::Test {
 protected:
  CostModelTest() {
    device_.bandwidth = 1e30;
    constants_.layer_seconds = constants_.launch_seconds = constants_.launch_sum_seconds = 0;
    constants_.hand_off_seconds = constants_.link_latency = constants_.network_latency = 0;
  }

  // Returns the seconds of a forward pass, and those of a forward and a backward pass.
  [[nodiscard]] std::pair<double, double> time(const schema::MeshShape& shape = {},
                                               int64_t per_node = 8) const {
    const ShardedModel model(spec_, shape.pp, shape.tp);
    const CostModel cost(model, device_, constants_, {shape, per_node}, style_);
    return {cost.forward(pass_).total, cost.train(pass_, 1).passes};
  }

  schema::ModelSpec spec_ = testing::small_model();
  DeviceSpec device_ = testing::device_with(testing::gib);
  CostConstants constants_;
  ExecutionStyle style_;
  PassShape pass_ = {.tokens = 512, .scored = 512};
};

TEST_F(CostModelTest, QuantisedWeightsSpeedUpOnlyTheForwardPassAndAHeadIsInt8) {
  spec_.quantization = Quantization::int4;
  const auto [forward, both] = time();
  device_.int8_speedup = device_.int4_speedup = 2;
  EXPECT_NEAR(time().first, forward / 2, 1e-9);
  EXPECT_NEAR(time().second, both - (forward / 2), 1e-9);
  device_.int8_speedup = 1;
  EXPECT_GT(time().first, 1.1 * forward / 2);
  pass_.scored = 0;
  const double layers = time().first;
  device_.int4_speedup = 4;
  EXPECT_NEAR(time().first, layers / 2, 1e-9);
}

TEST_F(CostModelTest, AQuantisedTeachersHeadIsFaster) {
  device_.int8_speedup = 2;
  const double student = time().first;
  style_.teacher_hidden = 1024;
  const double teacher = time().first - student;
  style_.teacher_head_format = Quantization::int8;
  EXPECT_NEAR(time().first - student, teacher / 2, 1e-9);
}

TEST_F(CostModelTest, ACollectiveAcrossNodesTakesAsLongAsItsSlowerKindOfHop) {
  device_.flops = 1e30;
  const double seconds = time({.tp = 4}, 2).first;
  device_.link *= 2;
  EXPECT_DOUBLE_EQ(time({.tp = 4}, 2).first, seconds);
  device_.link /= 1000;
  EXPECT_GT(time({.tp = 4}, 2).first, seconds);
}

TEST_F(CostModelTest, ACpuSendsItsWholeSumToEachOtherTpRank) {
  device_.flops = 1e30;
  device_.sum_link = 1e9;
  constants_.tp_exposed = 1;
  const double bytes = 30 * 2 * 512 * 576 * style_.value_bytes;  // two sums in each layer
  EXPECT_NEAR(time({.tp = 3}).first, 2 * bytes / 1e9, 1e-9);
}

TEST_F(CostModelTest, LorasProductsAddToALayersFixedCost) {
  device_.flops = 1e30;
  constants_.layer_seconds = 1;
  EXPECT_NEAR(time().first, 30, 1e-9);
  spec_.lora.rank = 8;
  EXPECT_NEAR(time().first, 30 * 2.1, 1e-9);  // 4 products by A and 7 by B, besides 10 kernels
}

TEST_F(CostModelTest, ScatteringDividesWhatEachTpRankSendsToTheNextStage) {
  device_.flops = device_.link = 1e30;
  const double whole = time({.pp = 2, .tp = 3}, 3).first;
  style_.scatters_sends = true;
  EXPECT_NEAR(time({.pp = 2, .tp = 3}, 3).first, whole / 3, 1e-12);
}

TEST_F(CostModelTest, SelectiveRecomputationCostsOneForwardPassOfAttention) {
  const double without_attention = time().first;
  pass_.pairs = 512 * 256;
  const auto [forward, both] = time();
  style_.recomputes_attention = true;
  EXPECT_NEAR(time().second - both, forward - without_attention, 1e-9);
}

}  // namespace
}  // namespace rollmesh::planner
