#include <ATen/ops/ones.h>
#include <gmock/gmock.h>

#include <atomic>

#include "control/worker_group.h"
#include "job_fixtures.h"

namespace rollmesh::control {
namespace {

using ::testing::ContainsRegex;
using ::testing::ElementsAre;
using ::testing::ThrowsMessage;

std::vector<int64_t> values(Future future) {
  std::vector<int64_t> numbers;
  for (const Response& answer : future.get()) numbers.push_back(answer.value.body);
  return numbers;
}

// The parameter is whether messages go over UCX.
class PoolTest : public ::testing::TestWithParam<bool> {
 protected:
  CommandHandlers calls(Worker& worker) {
    CommandHandlers all;
    all["rank"] = [&](Command& request) {
      ++runs_;
      request.respond({worker.rank()});
    };
    all["backwards"] = [&](Command& request) {
      for (int64_t item = std::ssize(request.items()) - 1; item >= 0; --item) {
        request.respond({(request.items()[item].get<int64_t>() * 10) + worker.rank()}, item);
      }
    };
    all["keep"] = [](Command& request) {
      request.respond({}, 0, Message{.tensors = {at::ones(100000)}});
    };
    all["sum"] = [&](Command& request) {
      request.respond({worker.fetch(request.arguments()).tensors.at(0).sum().item<int64_t>()});
    };
    all["loop"] = [&](Command&) {
      cluster::poll_until([&] { return worker.is_cancelled(); }, {Seconds(60)});
    };
    all["refuse"] = [](Command&) { throw InputError("bad input"); };
    all["refuse late on 0"] = [&](Command&) {
      if (worker.rank() != 0) return;
      std::this_thread::sleep_for(Seconds(0.05));
      throw InputError("bad input");
    };
    return all;
  }

  std::atomic<int> runs_ = 0;
  cluster::StoreServer server_{"127.0.0.1", 0};
  control::ThreadWorkers job_{
      GetParam() ? testing::open_mailboxes(testing::form_job(testing::rendezvous_at(server_, 4)))
                 : comm::make_local_mailboxes(4),
      [this](Worker& worker) { worker.serve(calls(worker)); }};
  WorkerGroup everyone_{job_.pool()};
};
INSTANTIATE_TEST_SUITE_P(, PoolTest, ::testing::Bool());

TEST_P(PoolTest, GroupsSplitAndShareAPool) {
  const WorkerGroup part(job_.pool(), {.mesh = {3, 1}, .options = {.dp = 2}});
  const Future first = part.run_on_all("rank", {});
  EXPECT_THAT(values(everyone_.run_on_all("rank", {})), ElementsAre(0, 1, 2, 3));
  EXPECT_THAT(values(first), ElementsAre(3, 1));
  EXPECT_THAT(values(part.run_on_replica(1, "rank", {})), ElementsAre(1));
  EXPECT_THROW(WorkerGroup(job_.pool(), {.mesh = {4}}), std::invalid_argument);
}

TEST_P(PoolTest, ASplitIsByTokensAndGatheredInOrder) {
  const WorkerGroup pair(job_.pool(), {.mesh = {0, 1}, .options = {.dp = 2}});
  EXPECT_THAT(values(pair.run_split("backwards", {}, {{1, 3}, {2, 3}, {3, 9}, {4, 3}})),
              ElementsAre(11, 21, 30, 41));
  EXPECT_THAT(values(everyone_.run_split("backwards", {}, {{1, 5}})), ElementsAre(10));
  EXPECT_THAT(values(everyone_.run_split("backwards", {}, {})), ElementsAre());
}

TEST_P(PoolTest, AllOfAReplicaRunsACommandAndOneAnswers) {
  const WorkerGroup staged(job_.pool(), {.mesh = {0, 1, 2, 3}, .options = {.pp = 2, .tp = 2}});
  EXPECT_THAT(values(staged.run_on_replica(0, "rank", {})), ElementsAre(2));
  everyone_.run_on_all("backwards", {}).get();
  EXPECT_EQ(runs_, 4);
}

TEST_P(PoolTest, AResultComesFromItsBusyHolderUntilItsHandleIsDropped) {
  schema::ResultRef held = everyone_.run_on_replica(1, "keep", {}).next().kept;
  const Json handle = *held;
  EXPECT_THAT(values(everyone_.run_on_all("sum", {handle})), ::testing::Each(100000));
  {
    const Future busy = everyone_.run_on_replica(1, "loop", {});
    EXPECT_THAT(values(everyone_.run_on_replica(2, "sum", {handle})), ElementsAre(100000));
  }
  held.reset();
  everyone_.run_on_replica(1, "rank", {}).get();  // so the loop was cancelled
  EXPECT_THROW(everyone_.run_on_replica(2, "sum", {handle}).get(), WorkerError);
}

TEST_P(PoolTest, AWorkerThatDoesNotAnswerIsStillWaitedForAndHeard) {
  const WorkerGroup staged(job_.pool(), {.mesh = {0, 1}, .options = {.pp = 2}});
  EXPECT_THAT([&] { staged.run_on_replica(0, "refuse late on 0", {}).get(); },
              ThrowsMessage<InputError>(ContainsRegex("failed on worker 0")));
}

TEST_P(PoolTest, AnExceptionEndsEveryWaitWithItsRankAndCall) {
  Future stuck = everyone_.run_on_replica(0, "loop", {});
  const Future failing = everyone_.run_on_replica(2, "refuse", {});
  EXPECT_THAT([&] { stuck.get(); },
              ThrowsMessage<InputError>(ContainsRegex("`refuse` failed on worker 2.*: bad input")));
}

}  // namespace
}  // namespace rollmesh::control
