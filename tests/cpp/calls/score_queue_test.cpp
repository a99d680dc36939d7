#include "calls/score_queue.h"

#include <gtest/gtest.h>

#include <atomic>

#include "calls/wire.h"
#include "control/thread_workers.h"

namespace rollmesh::calls {
namespace {

// Each response is the worker's rank, and then the rows of all groups that its command gave it.
using Responses = std::vector<std::vector<int64_t>>;

class ScoreQueueTest : public ::testing::Test {
 protected:
  control::CommandHandlers make_handlers(control::Worker& worker) {
    control::CommandHandlers handlers;
    handlers["list"] = [&](control::Command& command) {
      ++runs_;
      std::vector<int64_t> listed = {worker.rank()};
      for (const schema::Group group : command.items()) listed.push_back(group.prompt.row);
      for (int64_t item = 0; item < std::ssize(command.items()); ++item)
        command.respond({listed}, item);
    };
    handlers["nothing"] = [](control::Command&) {};
    return handlers;
  }

  // A replica has room for 100 tokens in each command.
  void open(schema::DeviceMesh mesh) {
    queue_ = std::make_unique<ScoreQueue>(control::WorkerGroup(job_.pool(), {std::move(mesh)}),
                                          "list", Json(), 100);
  }

  void add(int64_t groups, int64_t tokens) {
    for (; groups > 0; --groups) {
      handles_.push_back(
          queue_->add({.prompt = {std::ssize(handles_), std::vector<schema::TokenId>(tokens)}}));
    }
  }

  // The number of times that a worker has run the command, once all that were sent are done.
  int count_runs() {
    control::WorkerGroup(job_.pool()).run_on_all("nothing", {}).get();
    return runs_;
  }

  Responses take_all() {
    Responses responses;
    for (const ScoreQueue::Handle& handle : handles_)
      responses.push_back(queue_->take(handle, {}).value.body);
    return responses;
  }

  std::atomic<int> runs_ = 0;
  control::ThreadWorkers job_{
      2, [this](control::Worker& worker) { worker.serve(make_handlers(worker)); }};
  std::unique_ptr<ScoreQueue> queue_;
  std::vector<ScoreQueue::Handle> handles_;
};

TEST_F(ScoreQueueTest, ShortGroupsShareACommandUntilAMicroBatchIsFull) {
  open({.ranks = {0}});
  add(3, 40);
  EXPECT_EQ(count_runs(), 1);
  queue_->flush();
  EXPECT_EQ(count_runs(), 2);
  EXPECT_EQ(take_all(), (Responses{{0, 0, 1}, {0, 0, 1}, {0, 2}}));
}

TEST_F(ScoreQueueTest, ALongGroupStartsAtOnce) {
  open({{0, 1}, {.dp = 2}});
  add(3, 60);
  EXPECT_EQ(count_runs(), 3);
  EXPECT_EQ(take_all(), (Responses{{0, 0}, {1, 1}, {0, 2}}));
}

TEST_F(ScoreQueueTest, WaitingForOneGroupStartsEveryReplica) {
  open({{0, 1}, {.dp = 2}});
  add(3, 10);
  EXPECT_EQ(count_runs(), 0);
  EXPECT_TRUE(queue_->is_done(handles_.front(), Seconds(20)));
  EXPECT_EQ(count_runs(), 2);
  EXPECT_EQ(take_all(), (Responses{{0, 0, 2}, {1, 1}, {0, 0, 2}}));
}

TEST_F(ScoreQueueTest, AnEpGroupRunsTogetherEvenIfAReplicaHasNoGroup) {
  open({{0, 1}, {.dp = 2, .ep = 2}});
  add(3, 200);
  EXPECT_EQ(count_runs(), 2);
  EXPECT_EQ(take_all(), (Responses{{0, 0}, {1, 1}, {0, 2}}));
  EXPECT_EQ(count_runs(), 4);
}

}  // namespace
}  // namespace rollmesh::calls
