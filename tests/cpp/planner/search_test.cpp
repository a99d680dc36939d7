#include "planner/search.h"

#include <gmock/gmock.h>

#include <ranges>

#include "base/random.h"
#include "planner/problems.h"

namespace rollmesh::planner {
namespace {

using testing::gib;

Problem random_problem(int64_t seed) {
  int64_t counter = 0;
  const auto one_of = [&](std::initializer_list<int64_t> values) {
    return *(values.begin() +
             static_cast<int64_t>(uniform({seed, counter++}) * real(std::ssize(values))));
  };
  const int64_t layers = one_of({2, 5, 12});
  schema::ModelSpec model = testing::small_model(layers, one_of({0, 1}) == 1);
  model.lora.rank = one_of({0, 0, 8});
  Problem problem = testing::grpo_problem(model, one_of({2, 3, 4, 6, 9, 40}) * gib / 4, 2);
  DeviceSpec& device = problem.cluster.front().device;
  device.link *= real(one_of({1, 10})) / 10;
  device.bandwidth *= real(one_of({1, 5}));
  if (one_of({0, 0, 1}) == 1)
    problem.cluster = {{device, 1, 1}, {testing::device_with(2 * gib), 1, 1}};
  Workload& workload = problem.workload;
  workload.rows = one_of({1, 3, 32});
  workload.mean_prompt_tokens = real(workload.prompt_tokens = one_of({10, 500}));
  workload.completion_tokens = one_of({8, 1000});
  workload.mean_completion_tokens = real(workload.completion_tokens) / real(one_of({1, 4}));
  workload.algorithm.max_staleness = one_of({0, 0, 1, 2});
  if (one_of({0, 1}) == 1) {
    workload.algorithm.has_reference = true;
    workload.algorithm.has_lora = model.lora.rank > 0;
    testing::set_calls_from_graph(problem, model);
    problem.calls.front().pins.micro_batch_tokens = 1500;
    problem.calls[1].pins.micro_batch_tokens = 64;
  }
  return problem;
}

TEST(SearchTest, AnnealingFindsWhatExhaustiveSearchDoes) {
  int fitting = 0;
  int not_plain = 0;
  for (int64_t seed = 0; fitting < 200; ++seed) {
    const Problem problem = random_problem(seed);
    const SearchSpace space(problem);
    const Search search(space);
    const ScoredCandidate exact = search.exhaustive();
    if (!exact.fits()) continue;
    ++fitting;
    not_plain += exact.seconds < 0.98 * search.score(space.default_choices()).seconds ? 1 : 0;
    const ScoredCandidate annealed = search.anneal(seed);
    ASSERT_TRUE(annealed.fits()) << seed;
    EXPECT_NEAR(annealed.seconds / exact.seconds, 1, 1e-6) << seed;
  }
  EXPECT_GT(not_plain, 50);
}

// Returns how many seconds the busiest worker works in one step.
double count_busiest(const CandidatePlan& candidate, const std::vector<CallDurations>& durations) {
  std::map<int64_t, double> seconds;
  for (std::size_t call = 0; call < durations.size(); ++call) {
    for (const int64_t worker : candidate.calls()[call].worker_set().workers)
      seconds[worker] += durations[call].compute_seconds();
  }
  return std::ranges::max(seconds | std::views::values);
}

TEST(SearchTest, NoStepIsForecastShorterThanAWorkersWork) {
  for (int64_t seed = 0; seed < 300; ++seed) {
    int64_t counter = 0;
    const auto random_index = [&](int64_t end) {
      return static_cast<int>(uniform({seed, 1, counter++}) * real(end));
    };
    Problem problem = random_problem(seed);
    problem.cluster.back().count = 1 + random_index(3);
    for (NodeGroup& nodes : problem.cluster) nodes.device.is_exact = seed % 2 == 0;
    problem.workload.algorithm.max_staleness = random_index(7);
    problem.workload.updates = 1 + random_index(3);
    problem.workload.algorithm.streams = random_index(2) == 0;
    if (random_index(2) == 0) {
      problem.workload.algorithm.has_critic = true;
      const schema::ModelSpec critic = schema::with_scalar_head(problem.calls.front().model);
      problem.calls.push_back({"train_critic", CallKind::train, critic});
      problem.calls.push_back({"values", CallKind::score, critic, {}, "train_critic"});
    }
    const SearchSpace space(problem);
    const Search search(space);
    for (int trial = 0; trial < 20; ++trial) {
      Choices choices;
      for (int call = 0; call < space.calls(); ++call)
        choices.push_back({random_index(std::ssize(space.layouts(call))),
                           random_index(std::ssize(space.strategies(call)))});
      const CandidatePlan candidate(space, choices);
      const auto durations =
          predict_durations(problem, candidate, search.lengths(), ReshardTiming::estimated);
      const double step = search.simulator().run(candidate, durations).step_seconds * (1 + 1e-9);
      ASSERT_GE(step, count_busiest(candidate, durations)) << seed;
    }
  }
}

TEST(SearchTest, TheSameSeedFindsTheSamePlan) {
  const Problem problem = testing::grpo_problem(testing::small_model(), 2 * gib, 8);
  const SearchSpace space(problem);
  EXPECT_EQ(Search(space).anneal(3).choices, Search(space).anneal(3).choices);
}

}  // namespace
}  // namespace rollmesh::planner
