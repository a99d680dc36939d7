#include "algorithms/online.h"

#include <gmock/gmock.h>

#include <thread>

#include "algorithms/node_tasks.h"
#include "algorithms/run_worker.h"
#include "calls/devices.h"
#include "control/thread_workers.h"
#include "fixtures.h"
#include "schema/graphs.h"

namespace rollmesh::algorithms {
namespace {

struct Placements {
  schema::Placement train;
  schema::Placement generate;
};

schema::Placement place(std::vector<int64_t> mesh, int64_t pp, int64_t tp, bool offload = false) {
  return {{std::move(mesh), {.pp = pp, .tp = tp}},
          {.micro_batch_tokens = 12, .offload = offload, .cache_tokens = 512}};
}

class OnlineTest : public ::testing::TestWithParam<Placements> {
 protected:
  static control::WorkerPool& with_devices(control::WorkerPool& pool) {
    calls::open_devices(control::WorkerGroup(pool), "cpu", "auto");
    return pool;
  }

  OnlineTest() {
    policy_.load(testing::tiny_weights(), 0);
    policy_.add_optimizer({.schedule = {.peak = 0.05}});
  }

  void run(const Rewards& rewards, const std::function<void()>& poll = {}) {
    int64_t step = 0;
    const auto next_batch = [&]() -> std::optional<schema::Batch> {
      if (++step > 3) return std::nullopt;
      return schema::Batch{
          step, {{.prompt = testing::make_prompt(0, 5)}, {.prompt = testing::make_prompt(1, 9)}}};
    };
    const RunCallbacks callbacks = {
        next_batch, {poll}, [](const schema::Group&) {}, [&] { return rewards; }};
    run_online({&policy_, &sampler_},
               {.steps = {1, 3},
                .rows = 2,
                .updates = {2},
                .sampling = {.samples = 2, .max_new_tokens = 4}},
               callbacks,
               [&](schema::StepRecord record) { records_.push_back(std::move(record)); });
  }

  std::vector<schema::StepRecord> records_;
  control::ThreadWorkers job_{4, [](control::Worker& worker) {
                                run_worker(worker, {.open_device = [](const std::string&) {
                                             return calls::LocalDevice();
                                           }});
                              }};
  calls::DistributedModel policy_{with_devices(job_.pool()), "policy",
                                  testing::tiny_spec(),      GetParam().train,
                                  /*bfloat16=*/true,         /*trainable=*/true};
  calls::WeightReplica sampler_{policy_, "generate", GetParam().generate};
};
INSTANTIATE_TEST_SUITE_P(
    , OnlineTest,
    ::testing::Values(Placements{place({0}, 1, 1), place({0}, 1, 1)},
                      Placements{place({0}, 1, 1), place({1, 2}, 2, 1)},
                      Placements{place({0, 1, 2, 3}, 2, 2, true), place({0, 1, 2, 3}, 2, 2)},
                      Placements{place({0, 1, 2}, 1, 3, true), place({3, 1, 0}, 1, 3, true)}));

TEST_P(OnlineTest, EachStepSamplesFromTheWeightsThatItTrains) {
  run({0, 1});
  ASSERT_EQ(records_.size(), 3);
  for (const schema::StepRecord& record : records_) {
    EXPECT_EQ(record.metrics.at("logprob_gap"), 0);
    EXPECT_GT(record.metrics.at("trained_tokens"), 0);
  }
}

TEST_P(OnlineTest, GroupsWithEqualRewardsAreNotComputedButTheOptimizerSteps) {
  run({0.7, 0.7});
  for (const schema::StepRecord& record : records_) {
    EXPECT_EQ(record.metrics.at("trained_tokens"), 0);
    EXPECT_EQ(record.metrics.at("loss"), 0);
  }
  EXPECT_EQ(policy_.version(), 6);
}

TEST_P(OnlineTest, ACancelledRunEndsOnAStepThatWasRecorded) {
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

TEST_P(OnlineTest, EveryNodeOfEveryGraphHasATask) {
  for (const schema::GraphSettings& settings : testing::list_graph_settings()) {
    const schema::Graph graph =
        schema::describe_graph(settings, testing::facts_with_most_nodes(settings));
    RunResources resources = {.train_task = std::make_unique<calls::TrainTask>(
                                  std::vector<calls::ModelTrainer>(), calls::UpdateSchedule())};
    for (const schema::CallSpec& call : graph.calls) {
      resources.models[call.name] = &policy_;
      resources.replicas[call.name] = &sampler_;
    }
    const RunCallbacks callbacks;
    const control::Tasks tasks = make_node_tasks(graph, settings, std::move(resources), callbacks);
    ASSERT_EQ(tasks.size(), graph.nodes.size());
    for (const auto& [name, task] : tasks) ASSERT_NE(task, nullptr) << name;
  }
}

}  // namespace
}  // namespace rollmesh::algorithms
