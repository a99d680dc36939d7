#include <ATen/ops/ones.h>
#include <gmock/gmock.h>

#include <atomic>
#include <thread>

#include "control/worker_group.h"
#include "dataflow/executor.h"
#include "job_fixtures.h"

namespace rollmesh::dataflow {
namespace {

using comm::Message;
using ::testing::ContainsRegex;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

std::unique_ptr<Task> count_to(int end, const char* item) {
  return make_task([=, next = 0](Ports& ports) mutable {
    ports.emit(item, Message{next++});
    if (next == end) ports.finish();
  });
}

int take(Ports& ports, const char* item) { return ports.take<Message>(item).body; }

// Runs graphs across three workers, which are threads that communicate over UCX.
class RemoteEdgesTest : public ::testing::Test {
 protected:
  void run(std::vector<Node> nodes, std::vector<schema::Edge> edges) {
    nodes_ = std::move(nodes);
    edges_ = std::move(edges);
    control::WorkerGroup(job_.pool()).run_on_all("run", {}).get();
  }

  void execute_on(control::Worker& worker) {
    try {
      for (int round = 0; round < rounds_; ++round) execute(nodes_, edges_, worker);
    } catch (const std::exception&) {
      ++failures_;
      throw;
    }
  }

  std::vector<Node> nodes_;
  std::vector<schema::Edge> edges_;
  int rounds_ = 1;  // how many times one command runs the graph
  std::atomic<int> failures_ = 0;
  cluster::StoreServer server_{"127.0.0.1", 0};
  control::ThreadWorkers job_{
      testing::open_mailboxes(testing::form_job(testing::rendezvous_at(server_, 3))),
      [this](control::Worker& worker) {
        worker.serve({{"run", [&](control::Command&) { execute_on(worker); }}});
      }};
};

TEST_F(RemoteEdgesTest, AGraphThatFansOutAndInDeliversEveryItemWithinTheCredits) {
  std::atomic<int> seen = 0;
  std::vector<int> sums;
  const auto source = count_to(100, "n");
  const auto twice = make_task([&](Ports& ports) {
    ++seen;
    ports.emit("doubled", Message{2 * take(ports, "n")});
  });
  const auto add = make_task([&, count = 0, sum = 0](Ports& ports) mutable {
    // With two credits, the source is at most two items ahead of `add`, and so is `twice`.
    EXPECT_LE(seen, count + 2);
    sum += take(ports, "n") + take(ports, "doubled");
    if (++count % 25 == 0) ports.emit("sum", Message{std::exchange(sum, 0)});
  });
  const auto sink = make_task([&](Ports& ports) { sums.push_back(take(ports, "sum")); });
  run({{"source", source.get(), 0},
       {"twice", twice.get(), 1},
       {"add", add.get(), 2},
       {"sink", sink.get(), 0}},
      {{"source", "twice", "n"},
       {"source", "add", "n"},
       {"twice", "add", "doubled"},
       {"add", "sink", "sum"}});
  EXPECT_THAT(sums, ElementsAre(900, 2775, 4650, 6525));
}

TEST_F(RemoteEdgesTest, EdgesWithTheSameItemNameMergeIntoOneInput) {
  int sum = 0;
  const auto few = count_to(3, "n");
  const auto many = count_to(100, "n");
  const auto sink = make_task([&](Ports& ports) { sum += take(ports, "n"); });
  run({{"few", few.get(), 0}, {"many", many.get(), 1}, {"sink", sink.get(), 2}},
      {{"few", "sink", "n"}, {"many", "sink", "n"}});
  EXPECT_EQ(sum, 3 + 4950);
}

TEST_F(RemoteEdgesTest, ACycleRunsUntilOneOfItsTasksFinishes) {
  int steps = 0;
  const auto decide = make_task([&](Ports& ports) {
    const Json last = ports.take_or_default<Message>("n").body;
    if (last == 1) {
      ports.finish();
    } else {
      ports.emit("n", Message{last.is_null() ? Json(27) : last});
    }
  });
  const auto collatz = make_task([&](Ports& ports) {
    const int n = take(ports, "n");
    ++steps;
    ports.emit("n", Message{n % 2 == 0 ? n / 2 : (3 * n) + 1});
  });
  run({{"decide", decide.get(), 0}, {"collatz", collatz.get(), 2}},
      {{"decide", "collatz", "n"}, {"collatz", "decide", "n", 2, 1}});
  EXPECT_EQ(steps, 111);
}

TEST_F(RemoteEdgesTest, TwoWorkersSendEachOtherLargeItemsWithoutDeadlock) {
  const auto send = [] {
    return make_task([left = 5](Ports& ports) mutable {
      ports.emit("large", Message{.tensors = {at::ones(16000000)}});
      if (--left == 0) ports.finish();
    });
  };
  std::atomic<int64_t> total = 0;
  const auto receive = make_task([&](Ports& ports) {
    total += ports.take<Message>("large").tensors.at(0).sum().item<int64_t>();
  });
  const std::array senders = {send(), send()};
  run({{"send 0", senders[0].get(), 0},
       {"receive 0", receive.get(), 0},
       {"send 1", senders[1].get(), 1},
       {"receive 1", receive.get(), 1}},
      {{"send 0", "receive 1", "large", 1}, {"send 1", "receive 0", "large", 1}});
  EXPECT_EQ(total, 2 * 5 * 16000000);
}

TEST_F(RemoteEdgesTest, ACycleWithoutInitialItemsIsRefusedOnEveryWorker) {
  const auto never = make_task([](Ports&) { FAIL(); });
  const auto cycle = [&] {
    run({{"a", never.get(), 0}, {"b", never.get(), 1}}, {{"a", "b", "x", 1}, {"b", "a", "y", 1}});
  };
  EXPECT_THAT(cycle, ThrowsMessage<WorkerError>(HasSubstr("could never begin")));
  EXPECT_TRUE(cluster::poll_until([&] { return failures_ == 3; }, {Seconds(20)}));
}

TEST_F(RemoteEdgesTest, AWorkerThatIsAheadSendsNothingIntoAnEarlierGraph) {
  rounds_ = 5;
  std::vector<int> taken;
  const auto source = make_task([next = 0](Ports& ports) mutable {
    ports.emit("n", Message{next++});
    ports.finish();
  });
  const auto slow_sink = make_task([&](Ports& ports) {
    taken.push_back(take(ports, "n"));
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
    ports.finish();
  });
  run({{"source", source.get(), 0}, {"sink", slow_sink.get(), 1}}, {{"source", "sink", "n"}});
  EXPECT_THAT(taken, ElementsAre(0, 1, 2, 3, 4));
}

TEST_F(RemoteEdgesTest, AnErrorReachesAWorkerThatHasGoneOnToTheNextGraph) {
  rounds_ = 2;
  const auto source = make_task([](Ports& ports) {
    ports.emit("n", Message{0});
    ports.finish();
  });
  const auto relay = make_task([](Ports& ports) { ports.emit("m", Message{take(ports, "n")}); });
  const auto sink = make_task([](Ports& ports) { take(ports, "m"); });
  const auto late = make_task([](Ports& ports) {
    take(ports, "n");
    std::this_thread::sleep_for(std::chrono::milliseconds(100));
    throw std::runtime_error("late");
  });
  // In the second graph, worker 1 waits for the source on worker 0, which has failed in the first.
  const auto twice = [&] {
    run({{"source", source.get(), 0},
         {"relay", relay.get(), 1},
         {"sink", sink.get(), 2},
         {"late", late.get(), 0}},
        {{"source", "relay", "n"}, {"relay", "sink", "m"}, {"source", "late", "n"}});
  };
  EXPECT_THAT(twice, ThrowsMessage<WorkerError>(ContainsRegex("failed on worker 0.*: late")));
  EXPECT_TRUE(cluster::poll_until([&] { return failures_ == 3; }, {Seconds(20)}));
}

TEST_F(RemoteEdgesTest, AnErrorReachesEveryWorkerAndNamesTheOneThatFailed) {
  const auto source = count_to(1000, "n");
  const auto middle = make_task([](Ports& ports) {
    if (take(ports, "n") == 7) throw std::runtime_error("seven");
  });
  const auto sink = make_task([](Ports&) { FAIL(); });
  const auto chain = [&] {
    run({{"source", source.get(), 0}, {"middle", middle.get(), 1}, {"sink", sink.get(), 2}},
        {{"source", "middle", "n"}, {"middle", "sink", "m"}});
  };
  EXPECT_THAT(chain, ThrowsMessage<WorkerError>(ContainsRegex("failed on worker 1.*: seven")));
  EXPECT_TRUE(cluster::poll_until([&] { return failures_ == 3; }, {Seconds(20)}));
}

}  // namespace
}  // namespace rollmesh::dataflow
