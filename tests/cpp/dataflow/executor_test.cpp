#include "dataflow/executor.h"

#include <gmock/gmock.h>

#include <atomic>
#include <numeric>
#include <thread>

namespace rollmesh::dataflow {
namespace {

using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

std::unique_ptr<Task> count_to(int end, std::atomic<int>& sent) {
  return make_task([end, &sent](Ports& ports) {
    if (sent == end) {
      ports.finish();
    } else {
      ports.emit("n", sent++);
    }
  });
}

TEST(ExecutorTest, ItemsArriveInOrderAndNeverExceedTheCredits) {
  for (const int64_t lane : {0, 1}) {
    std::atomic<int> sent = 0;
    std::vector<int> received;
    const auto source = count_to(500, sent);
    const auto sink = make_task([&](Ports& ports) {
      EXPECT_LE(sent - std::ssize(received), 3);
      received.push_back(ports.take<int>("n"));
    });
    execute({{"source", source.get(), 0}, {"sink", sink.get(), lane}},
            {{"source", "sink", "n", 3}});
    std::vector<int> expected(500);
    std::iota(expected.begin(), expected.end(), 0);
    EXPECT_EQ(received, expected);
  }
}

TEST(ExecutorTest, ACycleAlternatesWithAnInitialItemAndIsRefusedWithout) {
  std::atomic<int> sent = 0;
  std::string order;
  const auto source = count_to(3, sent);
  const auto first = make_task([&](Ports& ports) {
    order += 'a';
    ports.drop("permit");
    ports.emit("m", ports.take<int>("n"));
  });
  const auto second = make_task([&](Ports& ports) {
    order += 'b';
    ports.drop("m");
    ports.emit("permit", {});
  });
  const auto run = [&](int64_t initial_items) {
    sent = 0;
    execute({{"source", source.get(), 0}, {"a", first.get(), 1}, {"b", second.get(), 2}},
            {{"source", "a", "n"}, {"a", "b", "m"}, {"b", "a", "permit", 1, initial_items}});
  };
  run(1);
  EXPECT_EQ(order, "ababab");
  EXPECT_THAT([&] { run(0); },
              ThrowsMessage<std::logic_error>(HasSubstr("`a` waits for `permit` from `b`")));
}

TEST(ExecutorTest, ADeadlockThrowsAndNamesTheWaitingNodes) {
  std::atomic<int> sent = 0;
  const auto source = count_to(9, sent);
  const auto never_emits = make_task([](Ports& ports) { ports.drop("n"); });
  const auto sink = make_task([](Ports&) {});
  const auto run = [&] {
    execute(
        {{"source", source.get()}, {"never emits", never_emits.get()}, {"sink", sink.get()}},
        {{"source", "never emits", "n"}, {"source", "sink", "n"}, {"never emits", "sink", "m"}});
  };
  EXPECT_THAT(run, ThrowsMessage<std::logic_error>(HasSubstr("`source` waits for room at `sink`")));
}

TEST(ExecutorTest, AnEdgeThatWaitsUntilFullGivesThe1F1BSchedule) {
  std::string order;
  const auto forward = make_task([&, left = 5](Ports& ports) mutable {
    order += 'F';
    ports.emit("activations", {});
    if (--left == 0) ports.finish();
  });
  const auto backward = make_task([&](Ports& ports) {
    order += 'B';
    ports.drop("activations");
  });
  execute({{"backward", backward.get()}, {"forward", forward.get()}}, {{.from = "forward",
                                                                        .to = "backward",
                                                                        .item = "activations",
                                                                        .credits = 3,
                                                                        .waits_until_full = true}});
  EXPECT_EQ(order, "FFFBFBFBBB");
}

TEST(ExecutorTest, APollThatThrowsCancelsALongFiring) {
  std::atomic<bool> has_started = false;
  const auto endless = make_task([&](Ports& ports) {
    for (has_started = true;; std::this_thread::yield()) ports.check_cancelled();
  });
  const auto poll = [&] {
    if (has_started) throw std::runtime_error("interrupted");
  };
  const auto run = [&] { execute({{"endless", endless.get(), 1}}, {}, {poll}); };
  EXPECT_THAT(run, ThrowsMessage<std::runtime_error>(HasSubstr("interrupted")));
}

}  // namespace
}  // namespace rollmesh::dataflow
