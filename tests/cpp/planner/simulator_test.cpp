#include "planner/simulator.h"

#include <gmock/gmock.h>

#include <set>

#include "base/error.h"
#include "planner/find_plan.h"
#include "planner/problems.h"
#include "planner/search.h"
#include "schema/graphs.h"

namespace rollmesh::planner {
namespace {

using testing::gib;

TEST(ScheduleTest, EveryNodeOfEveryGraphIsSimulatedAndEveryCallWorks) {
  for (const schema::GraphSettings& settings : testing::list_graph_settings()) {
    Problem problem = testing::grpo_problem(testing::small_model(), gib, 1);
    problem.workload.algorithm = settings;
    testing::set_calls_from_graph(problem, testing::small_model());
    for (const bool has_most_nodes : {false, true}) {
      schema::PlanFacts facts;
      if (has_most_nodes) facts = testing::facts_with_most_nodes(settings);
      std::vector<CallTraits> traits;
      for (const ModelCall& call : problem.calls) traits.push_back({facts[call.name]});
      std::set<int> working;
      for (const ScheduledTask& task : unroll_graph(problem, traits).tasks) {
        if (task.seconds != nullptr && task.activity == Activity::work) working.insert(task.call);
      }
      ASSERT_EQ(working.size(), problem.calls.size());
    }
  }
}

// The usual graph, with a teacher that scores each group between the reference and `collect`.
schema::Graph describe_with_teacher(const schema::GraphSettings& settings,
                                    const schema::PlanFacts& facts) {
  schema::Graph graph = schema::describe_graph(settings, facts);
  graph.calls.push_back({"teacher", CallKind::score, schema::ModelRole::reference});
  graph.nodes.push_back({.name = "teacher", .kind = schema::NodeKind::score, .calls = {"teacher"}});
  std::ranges::find(graph.edges, "collect", &schema::Edge::to)->to = "teacher";
  graph.edges.push_back({"teacher", "collect", schema::items::group});
  graph.edges.push_back({"teacher", "scored", "teacher"});
  return graph;
}

// Generation runs on worker 0, and all other calls on worker 1.
class SimulatorTest : public ::testing::Test {
 protected:
  SimulatorTest() { update_calls(); }

  // Makes the problem's calls those of its graph, after a change to the algorithm.
  void update_calls() {
    testing::set_calls_from_graph(problem_, testing::small_model());
    for (ModelCall& call : problem_.calls) call.pins = {.workers = {{1}}, .offload = false};
    problem_.calls[1].pins = {.workers = {{0}}, .micro_batch_tokens = 16};
  }

  double run(ReshardTiming transfers = ReshardTiming::estimated) {
    const SearchSpace space(problem_);
    const CandidatePlan candidate(space, space.default_choices());
    durations_ = predict_durations(problem_, candidate, Search(space).lengths(), transfers);
    return Simulator(problem_).run(candidate, durations_).step_seconds;
  }

  Problem problem_ = testing::grpo_problem(testing::small_model(), 64 * gib, 2);
  schema::GraphSettings& algorithm_ = problem_.workload.algorithm;
  std::vector<CallDurations> durations_;
};

TEST_F(SimulatorTest, ANodeThatIsAddedToTheGraphShowsInTheForecast) {
  algorithm_ = {.has_reference = true, .streams = false};
  update_calls();
  const double without = find_plan(problem_).timeline.step_seconds;
  problem_.describe_graph = describe_with_teacher;
  update_calls();
  const Forecast forecast = find_plan(problem_);
  ASSERT_EQ(forecast.calls.at(3).name, "teacher");
  double teaching = 0;
  for (const TimelineEvent& event : forecast.timeline.events)
    teaching += event.call == 3 ? event.end - event.start : 0;
  EXPECT_GT(teaching, 0);
  EXPECT_NEAR(teaching, forecast.calls[3].seconds, 1e-9);
  EXPECT_NEAR(forecast.timeline.step_seconds, without + teaching, 1e-9);
}

TEST_F(SimulatorTest, CallsThatAreNotTheGraphsAreRefused) {
  algorithm_.has_reference = true;
  EXPECT_THAT([&] { run(); }, ::testing::ThrowsMessage<std::invalid_argument>(
                                  ::testing::HasSubstr("`reference` scores")));
}

TEST_F(SimulatorTest, PhasesAddUpWithoutStreamingAndOverlapWithItOrWithStaleness) {
  const double streamed = run();
  const double train = durations_[0].compute_seconds();
  const double generate = durations_[1].compute_seconds();
  const double reshard = durations_[1].reshard;
  algorithm_.streams = false;
  EXPECT_NEAR(run(), generate + train + reshard, 1e-9);
  EXPECT_LT(streamed, 0.9 * run());
  algorithm_.max_staleness = 1;
  EXPECT_NEAR(run(), std::max(generate, train) + reshard, 1e-9);
}

TEST_F(SimulatorTest, WhiteningHoldsBackOnlyTrainingButResamplingAlsoHoldsBackScoring) {
  algorithm_ = {.has_reference = true, .resample = 1};
  update_calls();
  const double resampled = run();
  const double scoring = durations_[2].compute_seconds();
  EXPECT_NEAR(resampled,
              durations_[1].reshard + durations_[1].compute_seconds() + scoring +
                  durations_[0].compute_seconds(),
              1e-9);
  algorithm_ = {.has_reference = true, .whitens = true};
  EXPECT_THAT(resampled - run(),
              ::testing::AllOf(::testing::Gt(0.1 * scoring), ::testing::Lt(scoring)));
}

TEST_F(SimulatorTest, AKlPenaltyInTheRewardCostsAForwardPassOnInexactKernels) {
  algorithm_ = {.has_reference = true, .streams = false};
  update_calls();
  for (const bool is_exact : {true, false}) {
    problem_.cluster.front().device.is_exact = is_exact;
    algorithm_.kl_in_reward = false;
    const double in_loss = run();
    algorithm_.kl_in_reward = true;
    // The reference's scoring is also one forward pass over the batch.
    EXPECT_NEAR((run() - in_loss) / durations_[2].compute_seconds(), is_exact ? 0 : 1, 0.2);
  }
}

TEST_F(SimulatorTest, UnevenCompletionsTakeLongerThanEvenOnesOfTheSameMean) {
  problem_.calls[1].pins.micro_batch_tokens = 1024;
  problem_.workload.mean_completion_tokens = 200;
  run();
  const double uneven = durations_[1].compute_seconds();
  problem_.workload.completion_tokens = 200;
  run();
  EXPECT_GT(uneven, 1.1 * durations_[1].compute_seconds());
}

TEST_F(SimulatorTest, UnevenGroupsDelayReplicasAndPipelinesButNotOneWorker) {
  problem_.workload.mean_prompt_tokens = problem_.workload.mean_completion_tokens = 100;
  const auto find_delay = [&](const PinnedSettings& pins) {
    problem_.calls[0].pins = pins;
    const auto time_passes = [&](int64_t longest) {
      problem_.workload.prompt_tokens = problem_.workload.completion_tokens = longest;
      run();
      return durations_[0].passes;
    };
    return time_passes(1000) / time_passes(100);
  };
  EXPECT_DOUBLE_EQ(find_delay({.workers = {{1}}, .micro_batch_tokens = 1000}), 1);
  // Each replica has four groups, and the busier one a quarter of a group more.
  EXPECT_NEAR(find_delay({.workers = {{0, 1}}, .micro_batch_tokens = 1000}), 4.25 / 4, 1e-9);
  EXPECT_NEAR(find_delay({.pp = 2, .micro_batch_tokens = 1000}), 7.0 / 6, 1e-9);
}

TEST_F(SimulatorTest, ReusedActivationsCostTheirCopiesAndASpotCheck) {
  const auto time_calls = [&](int64_t reuse_tokens) {
    problem_.calls[0].pins = {.workers = {{0}}, .reuse_tokens = reuse_tokens};
    run();
    return durations_;
  };
  const std::vector<CallDurations> without = time_calls(0);
  const std::vector<CallDurations> with = time_calls(10000);
  EXPECT_LT(with[0].passes, without[0].passes);
  EXPECT_GT(with[0].finish, without[0].finish);
  EXPECT_GT(with[1].generation.seconds, without[1].generation.seconds);
}

TEST_F(SimulatorTest, APinnedPlanIsSimulatedAsItIsFoundUnlessItDoesNotFit) {
  problem_.calls[0].pins.micro_batch_tokens = 4000;
  problem_.calls[0].pins.recompute = false;
  EXPECT_DOUBLE_EQ(simulate_plan(problem_).timeline.step_seconds,
                   find_plan(problem_).timeline.step_seconds);
  problem_.cluster.front().device.free_bytes = gib;
  EXPECT_THROW(simulate_plan(problem_), InputError);
}

TEST_F(SimulatorTest, TheEstimateOfReshardingIsNearThatOfItsTransferLists) {
  problem_.cluster = {{testing::device_with(64 * gib), 2, 4}};
  const std::vector<PinnedSettings> layouts = {
      {.tp = 2, .pp = 4}, {.pp = 2}, {.workers = {{0, 1, 2, 3}}, .pp = 2}, {.workers = {{4, 5}}}};
  for (const auto& [from, to] : {std::pair{0, 1}, {1, 0}, {2, 3}, {3, 2}, {3, 1}}) {
    problem_.calls[0].pins = layouts[from];
    problem_.calls[1].pins = layouts[to];
    run(ReshardTiming::listed);
    const double listed = durations_[1].reshard;
    run();
    EXPECT_THAT(durations_[1].reshard / listed,
                ::testing::AllOf(::testing::Gt(0.4), ::testing::Lt(2.5)))
        << from << to;
  }
}

}  // namespace
}  // namespace rollmesh::planner
