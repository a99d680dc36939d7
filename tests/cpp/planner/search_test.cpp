#include "planner/search.h"

#include <gmock/gmock.h>

#include <ranges>

#include "base/random.h"
#include "planner/problems.h"

namespace rollmesh::planner {
namespace {

using testing::gib;

Problem draw_problem(int64_t seed) {
  int64_t draws = 0;
  const auto among = [&](std::initializer_list<int64_t> values) {
    return *(values.begin() +
             static_cast<int64_t>(uniform({seed, draws++}) * real(std::ssize(values))));
  };
  const int64_t layers = among({2, 5, 12});
  schema::ModelSpec model = testing::small_model(layers, among({0, 1}) == 1);
  model.lora.rank = among({0, 0, 8});
  Problem problem = testing::grpo_problem(model, among({2, 3, 4, 6, 9, 40}) * gib / 4, 2);
  DeviceSpec& device = problem.cluster.front().device;
  device.link *= real(among({1, 10})) / 10;
  device.bandwidth *= real(among({1, 5}));
  if (among({0, 0, 1}) == 1)
    problem.cluster = {{device, 1, 1}, {testing::device_with(2 * gib), 1, 1}};
  Workload& workload = problem.workload;
  workload.rows = among({1, 3, 32});
  workload.mean_prompt_tokens = real(workload.prompt_tokens = among({10, 500}));
  workload.completion_tokens = among({8, 1000});
  workload.mean_completion_tokens = real(workload.completion_tokens) / real(among({1, 4}));
  workload.max_staleness = among({0, 0, 1, 2});
  if (among({0, 1}) == 1) {
    problem.calls.push_back({"reference",
                             CallKind::score,
                             schema::base_of(model),
                             {},
                             model.lora.rank > 0 ? "train" : ""});
    problem.calls.front().pins.micro_batch_tokens = 1500;
    problem.calls[1].pins.micro_batch_tokens = 64;
  }
  return problem;
}

TEST(SearchTest, AnnealingFindsWhatExhaustiveSearchDoesAndNeitherBeatsTheBound) {
  int fitting = 0;
  int not_plain = 0;
  for (int64_t seed = 0; fitting < 200; ++seed) {
    const Problem problem = draw_problem(seed);
    const SearchSpace space(problem);
    const Search search(space);
    const ScoredCandidate exact = search.exhaust();
    if (!exact.fits()) continue;
    ++fitting;
    not_plain += exact.seconds < 0.98 * search.judge(space.plain()).seconds ? 1 : 0;
    const ScoredCandidate annealed = search.anneal(seed);
    ASSERT_TRUE(annealed.fits()) << seed;
    EXPECT_NEAR(annealed.seconds / exact.seconds, 1, 1e-6) << seed;
    EXPECT_LE(lower_bound(space, search.lengths()), exact.seconds) << seed;
  }
  EXPECT_GT(not_plain, 50);
}

// The seconds of work in a step on the busiest worker.
double count_busiest(const CandidatePlan& draft, const std::vector<CallDurations>& durations) {
  std::map<int64_t, double> seconds;
  for (std::size_t call = 0; call < durations.size(); ++call) {
    for (const int64_t worker : draft.calls()[call].mesh().workers)
      seconds[worker] += durations[call].work();
  }
  return std::ranges::max(seconds | std::views::values);
}

TEST(SearchTest, NoPlacementIsForecastUnderTheBoundOrUnderTheWorkOfAWorker) {
  for (int64_t seed = 0; seed < 300; ++seed) {
    int64_t draws = 0;
    const auto below = [&](int64_t end) {
      return static_cast<int>(uniform({seed, 1, draws++}) * real(end));
    };
    Problem problem = draw_problem(seed);
    problem.cluster.back().count = 1 + below(3);
    for (NodeGroup& nodes : problem.cluster) nodes.device.is_exact = seed % 2 == 0;
    problem.workload.max_staleness = below(7);
    problem.workload.updates = 1 + below(3);
    problem.workload.streams = below(2) == 0;
    if (below(2) == 0) {
      const schema::ModelSpec critic = schema::with_scalar_head(problem.calls.front().model);
      problem.calls.push_back({"train_critic", CallKind::train, critic});
      problem.calls.push_back({"values", CallKind::score, critic, {}, "train_critic"});
    }
    const SearchSpace space(problem);
    const Search search(space);
    const double bound = lower_bound(space, search.lengths());
    for (int trial = 0; trial < 20; ++trial) {
      Choices choices;
      for (int call = 0; call < space.calls(); ++call)
        choices.push_back(
            {below(std::ssize(space.layouts(call))), below(std::ssize(space.strategies(call)))});
      const CandidatePlan draft(space, choices);
      const auto durations = measure_calls(problem, draft, search.lengths(), Transfers::estimated);
      const double step = simulate(draft, durations).step_seconds * (1 + 1e-9);
      ASSERT_GE(step, bound) << seed;
      ASSERT_GE(step, count_busiest(draft, durations)) << seed;
    }
  }
}

TEST(SearchTest, TheSameSeedFindsTheSamePlan) {
  const Problem problem = testing::grpo_problem(testing::small_model(), 2 * gib, 8);
  const SearchSpace space(problem);
  EXPECT_EQ(Search(space).anneal(3).choices, Search(space).anneal(3).choices);
}

// With generation on worker 0 and training on worker 1.
class SimulatorTest : public ::testing::Test {
 protected:
  SimulatorTest() {
    problem_.calls[0].pins.workers = {{1}};
    problem_.calls[1].pins = {.workers = {{0}}, .micro_batch_tokens = 16};
  }

  double run(Transfers transfers = Transfers::estimated) {
    const SearchSpace space(problem_);
    const CandidatePlan draft(space, space.plain());
    durations_ = measure_calls(problem_, draft, Search(space).lengths(), transfers);
    return simulate(draft, durations_).step_seconds;
  }

  Problem problem_ = testing::grpo_problem(testing::small_model(), 64 * gib, 2);
  std::vector<CallDurations> durations_;
};

TEST_F(SimulatorTest, PhasesAddUpStreamingOverlapsThemAndStalenessLeavesTheLonger) {
  const double streamed = run();
  const double train = durations_[0].work();
  const double generate = durations_[1].work();
  const double reshard = durations_[1].reshard;
  problem_.workload.streams = false;
  EXPECT_NEAR(run(), generate + train + reshard, 1e-9);
  EXPECT_LT(streamed, 0.9 * run());
  problem_.workload.max_staleness = 1;
  EXPECT_NEAR(run(), std::max(generate, train) + reshard, 1e-9);
}

TEST_F(SimulatorTest, UnevenAnswersTakeLongerThanEvenOnesOfTheSameMean) {
  problem_.calls[1].pins.micro_batch_tokens = 1024;
  problem_.workload.mean_completion_tokens = 200;
  run();
  const double uneven = durations_[1].work();
  problem_.workload.completion_tokens = 200;
  run();
  EXPECT_GT(uneven, 1.1 * durations_[1].work());
}

TEST_F(SimulatorTest, TheEstimateOfReshardingIsNearThatOfItsTransferLists) {
  problem_.cluster = {{testing::device_with(64 * gib), 2, 4}};
  const std::vector<PinnedSettings> layouts = {
      {.tp = 2, .pp = 4}, {.pp = 2}, {.workers = {{0, 1, 2, 3}}, .pp = 2}, {.workers = {{4, 5}}}};
  for (const auto& [from, to] : {std::pair{0, 1}, {1, 0}, {2, 3}, {3, 2}, {3, 1}}) {
    problem_.calls[0].pins = layouts[from];
    problem_.calls[1].pins = layouts[to];
    run(Transfers::listed);
    const double listed = durations_[1].reshard;
    run();
    EXPECT_THAT(durations_[1].reshard / listed,
                ::testing::AllOf(::testing::Gt(0.4), ::testing::Lt(2.5)))
        << from << to;
  }
}

}  // namespace
}  // namespace rollmesh::planner
