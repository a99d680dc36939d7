#include "plan/fit.h"

#include <gmock/gmock.h>

#include "base/error.h"

namespace rollmesh::plan {
namespace {

using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

constexpr int64_t gib = int64_t{1024} * 1024 * 1024;
constexpr Workload workload = {.rows = 8,
                               .samples = 8,
                               .prompt_tokens = 1000,
                               .completion_tokens = 1000,
                               .optimizer_moments = 2};

spec::Plan fit_in(int64_t bytes, std::map<std::string, Pins> pins = {}, int64_t workers = 1,
                  int64_t lora_rank = 0) {
  const spec::Model smol = {.family = "llama",
                            .vocabulary = 49152,
                            .hidden = 576,
                            .intermediate = 1536,
                            .heads = 9,
                            .kv_heads = 3,
                            .head_size = 64,
                            .windows = std::vector<int64_t>(30),
                            .rope_frequencies = {1},
                            .tied = true,
                            .lora_rank = lora_rank};
  return fit({{"train", Work::train, smol, pins["train"]},
              {"generate", Work::generate, smol, pins["generate"], "train"}},
             workload, {.free_bytes = bytes, .efficient_tokens = 1024, .is_fused = true}, workers);
}

TEST(FitTest, WithRoomNothingIsComputedTwice) {
  const spec::Plan plan = fit_in(64 * gib);
  EXPECT_EQ(plan.calls.at("train").layout.micro_batch_tokens, 1000 + 1024);
  EXPECT_FALSE(plan.calls.at("train").layout.recompute);
  EXPECT_GE(plan.calls.at("generate").layout.cache_tokens, 8 * workload.packed_tokens(8));
}

TEST(FitTest, EveryPlanFitsAndTheTightestRecomputes) {
  for (int64_t bytes = 3 * gib; bytes < 12 * gib; bytes += gib / 4)
    EXPECT_LE(fit_in(bytes).peak_bytes, bytes);
  EXPECT_TRUE(fit_in(3 * gib).calls.at("train").layout.recompute);
}

TEST(FitTest, SaysWhatWouldFit) {
  EXPECT_THAT([] { fit_in(2 * gib); }, ThrowsMessage<InputError>(HasSubstr("optimizer.name: sgd")));
  EXPECT_THAT([] { fit_in(3 * gib, {{"train", {.recompute = false}}}); },
              ThrowsMessage<InputError>(HasSubstr("placement: auto")));
}

TEST(FitTest, LoraFitsWhereAllWeightsDoNot) {
  EXPECT_LE(fit_in(2 * gib, {}, 1, 16).peak_bytes, 2 * gib);
}

TEST(FitTest, WorkersShareOptimizerStateAndAsALastResortGradients) {
  const auto train = [](const spec::Plan& plan) { return plan.calls.at("train").layout; };
  const spec::Plan roomy = fit_in(64 * gib, {}, 8);
  EXPECT_EQ(train(roomy).dp, 8);
  EXPECT_FALSE(train(roomy).shard_gradients);
  EXPECT_LT(roomy.peak_bytes, fit_in(64 * gib).peak_bytes - (gib / 2));
  EXPECT_FALSE(train(fit_in(2 * gib, {}, 8)).shard_gradients);
  EXPECT_TRUE(train(fit_in(gib * 7 / 4, {}, 8)).shard_gradients);
}

TEST(FitTest, RefusesMeshesThatCannotRun) {
  const auto refusal = [](std::vector<int64_t> generate, std::vector<int64_t> train) {
    return [=] { fit_in(64 * gib, {{"generate", {generate}}, {"train", {train}}}, 3); };
  };
  EXPECT_THAT(refusal({0}, {0, 3}), ThrowsMessage<InputError>(HasSubstr("needs worker 3")));
  EXPECT_THAT(refusal({1, 1}, {1}), ThrowsMessage<InputError>(HasSubstr("worker 1 twice")));
}

TEST(FitTest, W5RefusesSplitsThatTheModelOrTheWorkersLack) {
  const auto refusal = [](const Pins& pins) {
    return [=] { fit_in(64 * gib, {{"train", pins}}, 40); };
  };
  EXPECT_THAT(refusal({.tp = 10}), ThrowsMessage<InputError>(HasSubstr("at most 9 workers")));
  EXPECT_THAT(refusal({.pp = 40}), ThrowsMessage<InputError>(HasSubstr("has 30 layers")));
  EXPECT_THAT(refusal({.tp = 3}), ThrowsMessage<InputError>(HasSubstr("a multiple of 3")));
}

TEST(FitTest, OtherCallsFollowTrainingUnlessPinned) {
  const auto generate = [](const Pins& pins) {
    const spec::Layout layout =
        fit_in(64 * gib, {{"train", {.tp = 2, .pp = 2}}, {"generate", pins}}, 8)
            .calls.at("generate")
            .layout;
    return std::vector{layout.dp, layout.pp, layout.tp};
  };
  EXPECT_THAT(generate({.cache_tokens = 4096}), ::testing::ElementsAre(2, 2, 2));
  EXPECT_THAT(generate({.tp = 2}), ::testing::ElementsAre(4, 1, 2));
  EXPECT_THAT(generate({.workers = {{7}}}), ::testing::ElementsAre(1, 1, 1));
}

TEST(FitTest, SplittingAndOffloadingLowerThePeak) {
  const auto peak = [](const Pins& train, const Pins& generate = {}) {
    return fit_in(64 * gib, {{"train", train}, {"generate", generate}}, 2).peak_bytes;
  };
  const int64_t alone = peak({.workers = {{0}}});
  EXPECT_LT(peak({.tp = 2}), alone * 3 / 4);
  EXPECT_LT(peak({.pp = 2}), alone * 3 / 4);
  EXPECT_LT(peak({.tp = 2, .offload = true}, {.tp = 1, .offload = true}),
            peak({.tp = 2}, {.tp = 1}));
}

TEST(FitTest, KeepsPinsThatHoldASample) {
  EXPECT_EQ(fit_in(64 * gib, {{"train", {.micro_batch_tokens = 2222}}})
                .calls.at("train")
                .layout.micro_batch_tokens,
            2222);
  EXPECT_THAT([] { fit_in(64 * gib, {{"generate", {.cache_tokens = 100}}}); },
              ThrowsMessage<InputError>(HasSubstr("placement.generate.cache_tokens is 100")));
}

}  // namespace
}  // namespace rollmesh::plan
