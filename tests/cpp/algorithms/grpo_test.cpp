#include "algorithms/grpo.h"

#include <gmock/gmock.h>

#include <cmath>
#include <thread>

#include "algorithms/serve.h"
#include "calls/devices.h"
#include "fixtures.h"
#include "job_fixtures.h"

namespace rollmesh::algorithms {
namespace {

using ::testing::DoubleNear;
using ::testing::Each;
using ::testing::ElementsAre;

std::vector<double> advantages(const Rewards& rewards) {
  spec::Group group;
  for (const std::optional<double>& reward : rewards) group.samples.push_back({.reward = reward});
  assign_advantages(group);
  std::vector<double> values;
  for (const spec::Sample& sample : group.samples) values.push_back(sample.advantage);
  return values;
}

TEST(AdvantageTest, M5AMissingRewardIsLeftOut) {
  EXPECT_THAT(advantages({1, 0, std::nullopt}),
              ElementsAre(DoubleNear(0.707106, 1e-6), DoubleNear(-0.707106, 1e-6), 0));
  EXPECT_EQ(GrpoLoss({}).part_of({}), train::Part::none);
}

TEST(AdvantageTest, M6EqualRewardsGiveExactlyZero) {
  EXPECT_THAT(advantages(Rewards(8, 0.7)), Each(0));
  EXPECT_THAT(advantages(Rewards(3, 1e9 + 0.1)), Each(0));
  EXPECT_THAT(advantages({5}), Each(0));
}

TEST(AdvantageTest, M7UsesTheSampleDeviation) {
  EXPECT_NEAR(advantages({1, 0, 0, 0})[0], 1.499997, 1e-6);
}

TEST(GrpoLossTest, ClipsOnlyWhereTheRatioHasAlreadyGained) {
  const GrpoLoss loss({.clip_low = 0.2, .clip_high = 0.3});
  const auto at = [&](double advantage, double ratio) {
    const train::TokenLoss token =
        loss.at({.log_probs = {0}, .advantage = advantage}, 0, std::log(ratio));
    return std::vector{token.value, token.slope};
  };
  const auto is = [](double value, double slope) {
    return ElementsAre(DoubleNear(value, 1e-9), DoubleNear(slope, 1e-9));
  };
  EXPECT_THAT(at(1, 1.5), is(-1.3, 0));
  EXPECT_THAT(at(1, 0.5), is(-0.5, -0.5));
  EXPECT_THAT(at(-1, 1.5), is(1.5, 1.5));
  EXPECT_THAT(at(-1, 0.5), is(0.8, 0));
}

TEST(GrpoLossTest, M12K3) { EXPECT_NEAR(train::k3(-1, -1.5).value, 0.106531, 1e-6); }

struct Placements {
  spec::Placement train;
  spec::Placement generate;
};

spec::Placement place(std::vector<int64_t> mesh, int64_t pp, int64_t tp, bool offload = false) {
  return {std::move(mesh),
          {.pp = pp, .tp = tp, .micro_batch_tokens = 12, .offload = offload, .cache_tokens = 512}};
}

class GrpoTest : public ::testing::TestWithParam<Placements> {
 protected:
  static control::Pool& with_devices(control::Pool& pool) {
    calls::open_devices(pool, "cpu", "auto");
    return pool;
  }

  GrpoTest() {
    policy_.load(testing::tiny_weights(), 0);
    policy_.add_optimizer({.schedule = {.peak = 0.05}});
  }

  void run(const Rewards& rewards, const std::function<void()>& poll = {}) {
    spec::Plan plan;
    plan.calls = {{"generate", sampler_.group().placement()},
                  {"train", policy_.group().placement()}};
    int64_t step = 0;
    const auto next_batch = [&]() -> std::optional<spec::Batch> {
      if (++step > 3) return std::nullopt;
      return spec::Batch{step, {testing::make_prompt(0, 5), testing::make_prompt(1, 9)}};
    };
    const Front front = {next_batch, [](const spec::Group&) {}, [&] { return rewards; }, {poll}};
    run_grpo(policy_, sampler_, nullptr, plan,
             {.rows = 2, .updates = 2, .sampling = {.samples = 2, .max_new_tokens = 4}}, front,
             [&](spec::Record record) { records_.push_back(std::move(record)); });
  }

  std::vector<spec::Record> records_;
  testing::LocalJob job_{
      4, [](control::Worker& worker) {
        serve(worker, {.open_device = [](const std::string&) { return calls::Hardware(); }});
      }};
  calls::HostedModel policy_{with_devices(job_.pool()), "policy",
                             testing::tiny_model(),     GetParam().train,
                             /*bfloat16=*/true,         /*trainable=*/true};
  calls::Sampler sampler_{policy_, GetParam().generate};
};
INSTANTIATE_TEST_SUITE_P(
    , GrpoTest,
    ::testing::Values(Placements{place({0}, 1, 1), place({0}, 1, 1)},
                      Placements{place({0}, 1, 1), place({1, 2}, 2, 1)},
                      Placements{place({0, 1, 2, 3}, 2, 2, true), place({0, 1, 2, 3}, 2, 2)},
                      Placements{place({0, 1, 2}, 1, 3, true), place({3, 1, 0}, 1, 3, true)}));

TEST_P(GrpoTest, W1EachStepSamplesFromTheWeightsThatItTrains) {
  run({0, 1});
  ASSERT_EQ(records_.size(), 3);
  for (const spec::Record& record : records_) {
    EXPECT_EQ(record.metrics.at("logprob_gap"), 0);
    EXPECT_GT(record.metrics.at("trained_tokens"), 0);
  }
}

TEST_P(GrpoTest, FlatGroupsAreNotComputedButTheOptimizerSteps) {
  run({0.7, 0.7});
  for (const spec::Record& record : records_) {
    EXPECT_EQ(record.metrics.at("trained_tokens"), 0);
    EXPECT_EQ(record.metrics.at("loss"), 0);
  }
  EXPECT_EQ(policy_.version(), 6);
}

TEST_P(GrpoTest, ACancelledRunEndsOnAStepThatWasObserved) {
  for (int polls = 1; polls < 25; ++polls) {
    int left = polls;
    const auto poll = [&] {
      if (--left > 0) return;
      // Lets the worker get ahead, as it would during a slow reward.
      std::this_thread::sleep_for(std::chrono::milliseconds(polls % 4));
      throw std::runtime_error("stop");
    };
    EXPECT_THROW(run({0, 1}, poll), std::runtime_error);
    EXPECT_EQ(policy_.version(), 2 * std::ssize(records_));
  }
}

}  // namespace
}  // namespace rollmesh::algorithms
