#include "kernels/cpu/thread_team.h"

#include <sched.h>
#ifdef __x86_64__
#include <pmmintrin.h>
#endif

#include <algorithm>
#include <chrono>
#include <span>
#include <utility>

namespace rollmesh::kernels::cpu {
namespace {

using Clock = std::chrono::steady_clock;
using std::chrono::microseconds;

constexpr int dismissed = -1;
constexpr int rounds = 1'000'000'000;  // after which the count starts again
// An assistant spins this long before it sleeps, which covers the serial parts of a decoding pass.
constexpr microseconds assistant_spin{200};
// The leader spins for longer than a task takes, since it might not get its core back.
constexpr microseconds leader_spin{2000};
// An assistant offers its core to other programs this often, between two tasks. The system would
// otherwise take the core in the middle of a task, for which the leader must wait.
constexpr microseconds yield_interval{1000};

// Makes this thread treat denormal numbers as zero while the object lives. It has no effect outside
// x86.
class FlushDenormals {
#ifdef __x86_64__
 public:
  FlushDenormals() { _mm_setcsr(saved_ | _MM_FLUSH_ZERO_ON | _MM_DENORMALS_ZERO_ON); }
  FlushDenormals(const FlushDenormals&) = delete;
  FlushDenormals& operator=(const FlushDenormals&) = delete;
  ~FlushDenormals() { _mm_setcsr(saved_); }

 private:
  unsigned saved_ = _mm_getcsr();
#endif
};

// Returns the value once `is_awaited` holds for it.
template <class Predicate>
int await(const std::atomic<int>& value, microseconds spin, const Predicate& is_awaited) {
  const Clock::time_point deadline = Clock::now() + spin;
  for (;;) {
    const int seen = value;
    if (is_awaited(seen)) return seen;
    if (Clock::now() > deadline) value.wait(seen);
#ifdef __x86_64__
    _mm_pause();
#endif
  }
}

// Moves this thread to an allowed CPU outside `taken`, if there is one, and leaves it unpinned.
void move_away_from(std::span<const std::atomic<int>> taken) {
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof allowed, &allowed) != 0) return;
  cpu_set_t others = allowed;
  for (const int cpu : taken) CPU_CLR(cpu, &others);
  if (CPU_COUNT(&others) > 0 && sched_setaffinity(0, sizeof others, &others) == 0)
    sched_setaffinity(0, sizeof allowed, &allowed);
}

}  // namespace

ThreadTeam::ThreadTeam(int64_t threads) : shares_(threads), cpus_(threads) {
  for (std::atomic<int>& cpu : cpus_) cpu = -1;
}

void ThreadTeam::run(int64_t count, int64_t unit, Task task) {
  unfinished_ = static_cast<int>(count);
  for (int64_t thread = 0; thread < std::ssize(shares_); ++thread) {
    const Range share = split_evenly(count, std::ssize(shares_), thread, unit);
    shares_[thread].end = share.end();
    shares_[thread].task = task;
    shares_[thread].unclaimed = share.size;
  }
  round_ = (round_ + 1) % rounds;
  round_.notify_all();
  work(0);
  wait_until_finished();
  if (!error_) return;
  has_error_.clear();
  std::rethrow_exception(std::exchange(error_, nullptr));
}

void ThreadTeam::run_alone(int64_t count, Task task) {
  [[maybe_unused]] const FlushDenormals flush;
  for (int64_t index = 0; index < count; ++index) task(index);
}

void ThreadTeam::assist(int64_t thread) {
  for (int round = 0; round != dismissed;) {
    work(thread);
    round = await(round_, assistant_spin, [&](int value) { return value != round; });
  }
  report(1);
}

void ThreadTeam::dismiss(int assistants) {
  unfinished_ = assistants;
  round_ = dismissed;
  round_.notify_all();
  wait_until_finished();
}

// To the system, two of the team on one core and a busy program on another is as balanced as any
// other arrangement. The team would then have only one of the two cores, and not one and a half.
void ThreadTeam::find_own_cpu(int64_t thread) {
  const int cpu = sched_getcpu();
  if (cpus_[thread] != cpu) cpus_[thread] = cpu;
  if (std::count(cpus_.begin(), cpus_.begin() + thread, cpu) > 0) move_away_from(cpus_);
}

void ThreadTeam::work(int64_t thread) {
  [[maybe_unused]] const FlushDenormals flush;
  thread_local Clock::time_point yielded;
  // Tasks are reported together, since a write to a shared line can take as long as a short task.
  int finished = 0;
  find_own_cpu(thread);
  for (int64_t offset = 0; offset < std::ssize(shares_); ++offset) {
    Share& share = shares_[(thread + offset) % std::ssize(shares_)];
    for (int64_t unclaimed = share.unclaimed; unclaimed > 0;) {
      if (!share.unclaimed.compare_exchange_weak(unclaimed, unclaimed - 1)) continue;
      try {
        share.task(share.end - unclaimed);
      } catch (...) {
        if (!has_error_.test_and_set()) error_ = std::current_exception();
      }
      ++finished;
      if (thread > 0 && Clock::now() - yielded > yield_interval) {
        report(std::exchange(finished, 0));
        sched_yield();
        yielded = Clock::now();
      }
      unclaimed = share.unclaimed;
    }
  }
  report(finished);
}

void ThreadTeam::report(int finished) {
  if (finished > 0 && unfinished_.fetch_sub(finished) == finished) unfinished_.notify_one();
}

void ThreadTeam::wait_until_finished() {
  await(unfinished_, leader_spin, [](int value) { return value == 0; });
}

}  // namespace rollmesh::kernels::cpu
