#include "kernels/cpu/thread_team.h"

#include <sched.h>

#include <latch>
#include <thread>

#include "fixtures.h"
#include "kernels/cpu/parallel.h"

namespace rollmesh::kernels::cpu {
namespace {

TEST(ThreadTeamTest, TheLeaderDoesTheSharesOfAssistantsThatNeverRun) {
  ThreadTeam team(4);
  std::vector<int64_t> order;
  team.run(6, 1, [&](int64_t task) { order.push_back(task); });
  EXPECT_EQ(order, (std::vector<int64_t>{0, 1, 2, 3, 4, 5}));
}

TEST(ThreadTeamTest, AThreadThatIsStuckInATaskLosesTheRestOfItsShare) {
  ThreadTeam team(2);
  const std::jthread assistant([&] { team.assist(1); });
  std::latch is_stuck(1);
  std::latch others(11);
  std::atomic<int64_t> stuck_task = -1;
  // The share of the assistant starts at the multiple of the unit after the middle.
  team.run(12, 4, [&](int64_t task) {
    if (std::this_thread::get_id() != assistant.get_id()) {
      is_stuck.wait();
      others.count_down();
      return;
    }
    stuck_task = task;
    is_stuck.count_down();
    others.wait();
  });
  team.dismiss(1);
  // An assistant that looks while the shares are being dealt may find only the first.
  EXPECT_TRUE(stuck_task == 8 || stuck_task <= 1) << stuck_task;
}

TEST(ThreadTeamTest, EveryTaskOfManyShortRunsIsDoneOnceWithMoreThreadsThanCores) {
  const testing::Threads threads(5);
  std::vector<int> counts(37);
  std::vector<int> expected(37);
  with_thread_team([&] {
    for (int64_t round = 0; round < 3000; ++round) {
      const int64_t tasks = round % std::ssize(counts);
      parallel_for(tasks, [&](int64_t task) { ++counts[task]; }, 1 + (round % 3));
      for (int64_t task = 0; task < tasks; ++task) ++expected[task];
      ASSERT_EQ(counts, expected);
    }
  });
}

TEST(ThreadTeamTest, AnExceptionReachesTheCallerAndTheTeamGoesOn) {
  const testing::Threads threads(3);
  const auto fail = [] {
    parallel_for(9, [](int64_t task) {
      if (task % 2 == 1) throw std::out_of_range("odd");
    });
  };
  std::atomic<int64_t> sum = 0;
  const auto body = [&] {
    EXPECT_THROW(fail(), std::out_of_range);
    parallel_for(4, [&](int64_t) { parallel_for(3, [&](int64_t task) { sum += task; }); });
    fail();
  };
  EXPECT_THROW(with_thread_team(body), std::out_of_range);
  EXPECT_EQ(sum, 12);
}

TEST(ThreadTeamTest, AnAssistantThatStartsOnTheLeadersCpuKeepsItsAffinity) {
  cpu_set_t allowed;
  ASSERT_EQ(sched_getaffinity(0, sizeof allowed, &allowed), 0);
  if (CPU_COUNT(&allowed) < 2) GTEST_SKIP() << "there is no other CPU";
  cpu_set_t one = {};
  CPU_SET(sched_getcpu(), &one);
  sched_setaffinity(0, sizeof one, &one);
  ThreadTeam team(2);
  team.run(0, 1, [](int64_t) {});
  team.dismiss(0);
  std::jthread([&] {
    sched_setaffinity(0, sizeof allowed, &allowed);
    team.assist(1);
    cpu_set_t after;
    sched_getaffinity(0, sizeof after, &after);
    EXPECT_TRUE(CPU_EQUAL(&after, &allowed));
  }).join();
  sched_setaffinity(0, sizeof allowed, &allowed);
}

}  // namespace
}  // namespace rollmesh::kernels::cpu
