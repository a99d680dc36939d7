#include "planner/find_plan.h"

#include <gmock/gmock.h>

#include "base/error.h"
#include "planner/candidate_plan.h"
#include "planner/problems.h"

namespace rollmesh::planner {
namespace {

using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

using testing::gib;

// Plans GRPO for a small model, on workers that each have `bytes` of free memory.
schema::Plan plan_with_memory(int64_t bytes, std::map<std::string, PinnedSettings> pins = {},
                              int64_t workers = 1, int64_t lora_rank = 0) {
  schema::ModelSpec model = testing::small_model();
  model.lora.rank = lora_rank;
  Problem problem = testing::grpo_problem(model, bytes, workers);
  for (ModelCall& call : problem.calls) call.pins = pins[call.name];
  problem.prefers_default_tp = true;
  return find_plan(problem).plan;
}

TEST(FindPlanTest, AmpleMemoryAvoidsRecomputationAndPreemption) {
  const schema::Plan plan = plan_with_memory(64 * gib);
  EXPECT_EQ(plan.calls.at("train").options.micro_batch_tokens, 1000 + 1024);
  EXPECT_FALSE(plan.calls.at("train").options.recompute);
  EXPECT_GE(plan.calls.at("generate").options.cache_tokens, 8 * (1000 + (8 * 999)));
}

TEST(FindPlanTest, EveryPlanFitsAndTheTightestRecomputesOrCutsItsSequences) {
  for (int64_t bytes = 3 * gib; bytes < 12 * gib; bytes += gib / 4)
    EXPECT_LE(plan_with_memory(bytes).peak_bytes, bytes);
  const auto train = [](const PinnedSettings& pins) {
    return plan_with_memory(3 * gib, {{"train", pins}}).calls.at("train").options;
  };
  EXPECT_TRUE(train({.micro_batch_tokens = 2000}).recompute);
  EXPECT_LT(train({.recompute = false}).micro_batch_tokens, 1999);
}

TEST(FindPlanTest, ARefusalSuggestsSettingsThatWouldFit) {
  EXPECT_THAT(
      [] { plan_with_memory(2 * gib); },
      ThrowsMessage<InputError>(HasSubstr("lora: {rank: 16}; optimizer.name: sgd; 2 workers")));
  EXPECT_THAT([] { plan_with_memory(gib * 5 / 2); },
              ThrowsMessage<InputError>(HasSubstr("with sampling.max_new_tokens: ")));
  EXPECT_THAT(
      [] {
        plan_with_memory(3 * gib, {{"train", {.micro_batch_tokens = 2000, .recompute = false}}});
      },
      ThrowsMessage<InputError>(HasSubstr("would fit: placement: auto.")));
}

TEST(FindPlanTest, ARefusalNamesMemoryGibOnlyIfItIsSet) {
  Problem problem = testing::grpo_problem(testing::small_model(2), gib / 16, 1);
  const auto plan = [&] { find_plan(problem); };
  EXPECT_THAT(plan, ThrowsMessage<InputError>(HasSubstr("the device has 0.06 GiB. ")));
  problem.has_memory_cap = true;
  EXPECT_THAT(plan, ThrowsMessage<InputError>(HasSubstr("0.06 GiB (or `memory_gib` allows")));
}

TEST(FindPlanTest, NoStrategyShrinksAGenerationPassSoFarThatItOnlyWaitsForTheWeights) {
  Problem problem = testing::grpo_problem(testing::small_model(), 64 * gib, 1);
  const auto smallest_pass = [&](double flops) {
    problem.cluster.front().device.flops = flops;
    const SearchSpace space(problem);
    const int last = static_cast<int>(space.strategies(1).size()) - 1;
    return CandidatePlan(space, {{}, {0, last}}).calls().back().options.micro_batch_tokens;
  };
  EXPECT_EQ(smallest_pass(1e11), 64 / 8);
  // A float32 weight is read in the time of 600 FLOPs, and a token takes 2.
  EXPECT_EQ(smallest_pass(1.5e13), 300);
}

TEST(FindPlanTest, LoraFitsWhereFullFineTuningDoesNot) {
  EXPECT_LE(plan_with_memory(2 * gib, {}, 1, 16).peak_bytes, 2 * gib);
}

TEST(FindPlanTest, ReplicasShardTheOptimiserAndTightMemoryShardsTheModel) {
  const schema::Plan roomy = plan_with_memory(
      64 * gib, {{"train", {.tp = 1, .pp = 1}}, {"generate", {.tp = 1, .pp = 1}}}, 8);
  EXPECT_LT(roomy.peak_bytes, plan_with_memory(64 * gib).peak_bytes - (gib / 2));
  const schema::Placement tight = plan_with_memory(gib, {}, 8).calls.at("train");
  EXPECT_TRUE(tight.mesh.shape.replica_workers() > 1 || tight.options.shard_weights);
}

TEST(FindPlanTest, ASinglePromptUsesTpUnlessTheDefaultTpIsPreferred) {
  Problem problem = testing::grpo_problem(testing::small_model(), 64 * gib, 3);
  problem.workload.rows = problem.workload.samples = 1;
  problem.cluster.front().device.link = 1e11;
  problem.cluster.front().device.flops = 1e11;
  EXPECT_GT(find_plan(problem).plan.calls.at("train").mesh.shape.tp, 1);
  problem.prefers_default_tp = true;
  const schema::Plan plan = find_plan(problem).plan;
  for (const auto& [name, call] : plan.calls) EXPECT_EQ(call.mesh.shape.tp, 1) << name;
}

TEST(FindPlanTest, RefusesMissingAndRepeatedWorkers) {
  const auto refusal = [](std::vector<int64_t> generate, std::vector<int64_t> train) {
    return [=] { plan_with_memory(64 * gib, {{"generate", {generate}}, {"train", {train}}}, 3); };
  };
  EXPECT_THAT(refusal({0}, {0, 3}), ThrowsMessage<InputError>(HasSubstr("needs worker 3")));
  EXPECT_THAT(refusal({1, 1}, {1}), ThrowsMessage<InputError>(HasSubstr("worker 1 twice")));
}

TEST(FindPlanTest, RefusesTpAndPpThatTheModelOrTheWorkersDoNotAllow) {
  const auto refusal = [](const PinnedSettings& pins) {
    return [=] { plan_with_memory(64 * gib, {{"train", pins}}, 40); };
  };
  EXPECT_THAT(refusal({.tp = 10}), ThrowsMessage<InputError>(HasSubstr("at most 9 workers")));
  EXPECT_THAT(refusal({.pp = 40}), ThrowsMessage<InputError>(HasSubstr("has 30 layers")));
  EXPECT_THAT(refusal({.tp = 3}), ThrowsMessage<InputError>(HasSubstr("a multiple of 3")));
}

TEST(FindPlanTest, KeepsPinnedSettingsAndOtherwiseUsesTheTrainersTp) {
  const auto generate = [](const PinnedSettings& pins) {
    const schema::Plan plan =
        plan_with_memory(64 * gib, {{"train", {.tp = 2, .pp = 2}}, {"generate", pins}}, 8);
    EXPECT_EQ(plan.calls.at("train").mesh.shape.dp, 2);
    return plan.calls.at("generate");
  };
  EXPECT_EQ(generate({.cache_tokens = 4096}).mesh.shape.tp, 2);
  EXPECT_EQ(generate({.cache_tokens = 4096}).options.cache_tokens, 4096);
  EXPECT_EQ(generate({.tp = 2}).mesh.shape.dp, 4);
  EXPECT_EQ(generate({.workers = {{7}}}).mesh.shape.dp, 1);
}

TEST(FindPlanTest, SplittingAndOffloadingLowerThePeak) {
  const auto peak = [](PinnedSettings train, PinnedSettings generate) {
    train.micro_batch_tokens = 2000;
    train.recompute = false;
    train.reuse_tokens = 0;
    generate.offload = generate.offload.value_or(false);
    return plan_with_memory(64 * gib, {{"train", train}, {"generate", generate}}, 2).peak_bytes;
  };
  const int64_t alone = peak({.workers = {{0}}}, {.workers = {{0}}});
  EXPECT_LT(peak({.tp = 2}, {.tp = 2}), alone * 3 / 4);
  EXPECT_LT(peak({.pp = 2}, {.pp = 2}), alone * 4 / 5);
  EXPECT_LT(peak({.tp = 2, .offload = true}, {.tp = 1, .offload = true}),
            peak({.tp = 2}, {.tp = 1}));
}

TEST(FindPlanTest, ReusesTheSamplersActivationsOnlyWithMemoryToSpare) {
  const auto reused = [](int64_t bytes, const PinnedSettings& train) {
    const schema::Plan plan = plan_with_memory(bytes, {{"train", train}}, 1);
    EXPECT_LE(plan.peak_bytes, bytes);
    return plan.calls.at("train").options.reuse_tokens;
  };
  EXPECT_GT(reused(16 * gib, {}), 0);
  EXPECT_GT(reused(64 * gib, {}), reused(16 * gib, {}));
  EXPECT_EQ(reused(64 * gib, {.reuse_tokens = 100}), 100);
  EXPECT_EQ(reused(64 * gib, {.recompute = true}), 0);
}

TEST(FindPlanTest, RoundedActivationsKeepOnlyTheResidualStreamAndTheLogitsInFloat32) {
  const auto bytes_per_reused_token = [](bool is_rounded) {
    Problem problem = testing::grpo_problem(testing::small_model(), 64 * gib, 1);
    problem.workload.bfloat16 = true;
    problem.cluster.front().device.rounds_activations = is_rounded;
    const SearchSpace space(problem);
    return CandidatePlan(space, space.default_choices()).calls().front().memories.front().reused();
  };
  // A layer caches two residual streams, its queries, keys and values, its attention's output, and
  // its MLP's gate and up projections.
  constexpr int64_t residuals = (((30 * 2) + 1) * 576) + 49152;
  constexpr int64_t others = int64_t{30} * ((15 * 64) + 576 + (2 * 1536));
  EXPECT_EQ(bytes_per_reused_token(false), 4 * (residuals + others));
  EXPECT_EQ(bytes_per_reused_token(true), (4 * residuals) + (2 * others));
}

TEST(FindPlanTest, ALargeGroupDecodesSlowerIfItsPromptIsReadSeveralTimes) {
  const auto generation_seconds = [](int64_t samples, double samples_per_read) {
    Problem problem = testing::grpo_problem(testing::small_model(), 64 * gib, 1);
    problem.workload.samples = samples;
    problem.calls.back().pins.micro_batch_tokens = 1024;
    problem.cluster.front().device.samples_per_prompt_read = samples_per_read;
    return find_plan(problem).calls.back().seconds;
  };
  EXPECT_EQ(generation_seconds(8, 16), generation_seconds(8, 64));
  EXPECT_GT(generation_seconds(64, 16), generation_seconds(64, 64));
}

TEST(FindPlanTest, CountsTheHeadsChunksInFlightAndTheStoreOfSamplingMasks) {
  Problem problem = testing::grpo_problem(testing::small_model(), 100 * testing::gib, 1);
  problem.calls.front().pins.micro_batch_tokens = 4000;
  problem.calls.front().pins.reuse_tokens = 0;
  problem.calls.back().pins.cache_tokens = 2048;  // so that training has the peak
  DeviceSpec& device = problem.cluster.front().device;
  int64_t peak = find_plan(problem).plan.peak_bytes;
  const auto growth = [&] {
    const int64_t before = std::exchange(peak, find_plan(problem).plan.peak_bytes);
    return peak - before;
  };
  constexpr int64_t vocabulary = 49152;
  device.head_chunk_tokens += 100;
  EXPECT_EQ(growth(), 100 * vocabulary * 5);
  device.head_chunks = 2;
  EXPECT_EQ(growth(), device.head_chunk_tokens * vocabulary * 4);
  problem.workload.has_sampling_masks = true;
  EXPECT_EQ(growth(), 0);
  device.stores_masks = true;
  EXPECT_EQ(growth(), testing::gib / 4);
}

TEST(FindPlanTest, KeepsAPinnedTokenCountUnlessOneSampleExceedsIt) {
  EXPECT_EQ(plan_with_memory(64 * gib, {{"train", {.micro_batch_tokens = 2222}}})
                .calls.at("train")
                .options.micro_batch_tokens,
            2222);
  EXPECT_THAT([] { plan_with_memory(64 * gib, {{"generate", {.cache_tokens = 100}}}); },
              ThrowsMessage<InputError>(HasSubstr("placement.generate.cache_tokens is 100")));
}

}  // namespace
}  // namespace rollmesh::planner
