#include <gmock/gmock.h>

#include "algorithms/advantages.h"
#include "algorithms/losses.h"

namespace rollmesh::algorithms {
namespace {

using ::testing::DoubleNear;
using ::testing::Each;
using ::testing::ElementsAre;
using ::testing::FloatNear;
using ::testing::Pointwise;
using Rewards = std::vector<std::optional<double>>;

std::vector<double> advantages(const Rewards& rewards, const AdvantageConfig& config = {}) {
  schema::Group group;
  for (const std::optional<double>& reward : rewards) group.samples.push_back({.reward = reward});
  assign_advantages(config, group);
  std::vector<double> values;
  for (const schema::Sample& sample : group.samples) values.push_back(sample.advantage);
  return values;
}

schema::Sample discounted(const AdvantageConfig& config, schema::Sample sample) {
  schema::Group group = {.samples = {std::move(sample)}};
  assign_advantages(config, group);
  return group.samples.front();
}

TEST(AdvantageTest, AMissingRewardIsLeftOut) {
  EXPECT_THAT(advantages({1, 0, std::nullopt}),
              ElementsAre(DoubleNear(0.707106, 1e-6), DoubleNear(-0.707106, 1e-6), 0));
  EXPECT_EQ(make_loss(describe({}))->participation({}), train::Participation::none);
}

TEST(AdvantageTest, EqualRewardsGiveExactlyZero) {
  EXPECT_THAT(advantages(Rewards(8, 0.7)), Each(0));
  EXPECT_THAT(advantages(Rewards(3, 1e9 + 0.1)), Each(0));
  EXPECT_THAT(advantages({5}), Each(0));
  EXPECT_THAT(advantages({5}, {Baseline::leave_one_out}), Each(0));
}

TEST(AdvantageTest, RewardsAreScaledByTheSampleStandardDeviation) {
  EXPECT_NEAR(advantages({1, 0, 0, 0})[0], 1.499997, 1e-6);
}

TEST(AdvantageTest, DiscountingSkipsMaskedTokens) {
  const schema::Sample sample = discounted({.baseline = Baseline::none, .gamma = 0.5},
                                           {.mask = {true, true, false, false, true}, .reward = 2});
  EXPECT_THAT(sample.returns, ElementsAre(0.5, 1, 0, 0, 2));
}

TEST(AdvantageTest, GaeDiscountsLaterErrorsByLambda) {
  const schema::Sample sample =
      discounted({.baseline = Baseline::critic, .lambda = 0.95},
                 {.mask = {true, true, true}, .reward = 1, .values = {0.5, 0.5, 0.5}});
  EXPECT_THAT(sample.advantages, Pointwise(FloatNear(1e-7), {0.45125, 0.475, 0.5}));
}

TEST(AdvantageTest, OneTokenWhitensToZero) {
  std::deque<schema::Group> batch = {{.samples = {{.mask = {true}, .reward = 1, .advantage = 3}}}};
  scale_over_batch({.scale = AdvantageScale::batch}, batch);
  EXPECT_THAT(batch[0].samples[0].advantages, ElementsAre(0));
}

TEST(LossTest, ClipsOnlyWhereTheRatioHasAlreadyGained) {
  const auto loss = make_loss(describe({.clip_low = 0.2, .clip_high = 0.3, .clip_dual = 3}));
  const auto at = [&](double advantage, double ratio) {
    const std::vector<train::SampleSums> sums(1);
    const train::TokenLoss token =
        loss->evaluate({{.advantage = advantage}, 0, {}, sums, 0, /*old=*/-std::log(ratio)});
    return std::vector{token.value, token.grad};
  };
  const auto is = [](double value, double grad) {
    return ElementsAre(DoubleNear(value, 1e-9), DoubleNear(grad, 1e-9));
  };
  EXPECT_THAT(at(1, 1.5), is(-1.3, 0));
  EXPECT_THAT(at(1, 0.5), is(-0.5, -0.5));
  EXPECT_THAT(at(-1, 1.5), is(1.5, 1.5));
  EXPECT_THAT(at(-1, 0.5), is(0.8, 0));
  EXPECT_THAT(at(-1, 4), is(3, 0));
}

TEST(LossTest, KlEstimatorsMatchTheirFormulas) {
  EXPECT_EQ(estimate_kl(KlEstimator::k1, -1, -1.5).value, 0.5);
  EXPECT_EQ(estimate_kl(KlEstimator::k2, -1, -1.5).value, 0.125);
  EXPECT_NEAR(estimate_kl(KlEstimator::k3, -1, -1.5).value, 0.106531, 1e-6);
  EXPECT_NEAR(estimate_kl(KlEstimator::k3_weighted, -1, -1.5, 2).value, 0.213061, 1e-6);
  EXPECT_NEAR(estimate_kl(KlEstimator::k3_clamped, -1, -1.5).grad, 0.393469, 1e-6);
  EXPECT_EQ(estimate_kl(KlEstimator::k3_clamped, -4, -1).value, 10);
  EXPECT_EQ(estimate_kl(KlEstimator::k3_clamped, -4, -1).grad, 0);
}

TEST(LossTest, DpoIsTheNegativeLogSigmoidOfTheMarginAndDoesNotOverflow) {
  const auto at = [](float margin) {
    const schema::Group pair = {.samples = {{.mask = {true, true}, .reference_sum = -4},
                                            {.mask = {true}, .reference_sum = -7}}};
    const train::LossStats sums = train::measure_loss(*make_loss(describe({LossKind::preference})),
                                                      pair, {{{margin - 3}, {-1}}, {{-7}}});
    return sums.loss / sums.denominator;
  };
  EXPECT_NEAR(at(2), 0.598139, 1e-6);
  EXPECT_DOUBLE_EQ(at(0), std::log(2));
  EXPECT_DOUBLE_EQ(at(-1e5), 1e4);
}

TEST(LossTest, TheValueLossFollowsEachAggregation) {
  using train::Aggregation;
  const float root_six = std::sqrt(6.0F);  // an error of this size has a loss of 3
  const schema::Group group = {
      .samples = {{.mask = {true}, .values = {0}, .returns = {std::sqrt(2.0F)}},
                  {.mask = {true, true, true},
                   .values = {0, 0, 0},
                   .returns = {root_six, root_six, root_six}}}};
  for (const auto& [aggregation, expected] : {std::pair{Aggregation::token_mean, 2.5},
                                              {Aggregation::seq_mean_token_mean, 2},
                                              {Aggregation::seq_mean_token_sum, 5}}) {
    const train::LossStats sums = train::measure_loss(
        *make_loss(describe({LossKind::value, aggregation})), group, {{{0}}, {{0}, {0}, {0}}});
    EXPECT_NEAR(sums.loss / sums.denominator, expected, 1e-6);
  }
}

TEST(LossTest, AnUnknownKindIsRefused) {
  Json description = describe({});
  description["kind"] = 99;
  EXPECT_THROW(make_loss(description), std::invalid_argument);
}

}  // namespace
}  // namespace rollmesh::algorithms
