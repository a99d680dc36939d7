#include "kernels/cpu/parallel.h"

#include <ATen/Parallel.h>
#include <omp.h>

#include <algorithm>
#include <exception>
#include <utility>

#include "kernels/cpu/thread_team.h"
namespace rollmesh::kernels::cpu {
namespace {

// The team that this thread leads, or null if it leads none or is inside one of its tasks.
ThreadTeam*& led_team() {
  thread_local ThreadTeam* team = nullptr;  // NOLINT(*-non-const-global-variables)
  return team;
}

// Sets `led_team` while the object lives.
class LeadScope {
 public:
  explicit LeadScope(ThreadTeam* team) : previous_(std::exchange(led_team(), team)) {}
  LeadScope(const LeadScope&) = delete;
  LeadScope& operator=(const LeadScope&) = delete;
  ~LeadScope() { led_team() = previous_; }

 private:
  ThreadTeam* previous_;
};

}  // namespace

int64_t thread_count() { return at::get_num_threads(); }

int64_t thread_index() { return omp_get_thread_num(); }

// The assistants are OpenMP's threads, which ATen uses too. A second set of threads would compete
// for the cores with the first, which spins for milliseconds after each of ATen's operations.
void with_thread_team(c10::function_ref<void()> body) {
  if (led_team() != nullptr) {
    body();
    return;
  }
  const int threads = at::in_parallel_region() ? 1 : at::get_num_threads();
  ThreadTeam team(threads);
  std::exception_ptr error;
#pragma omp parallel num_threads(threads) default(none) shared(team, error, body)
  if (thread_index() > 0) {
    team.assist(thread_index());
  } else {
    try {
      const LeadScope lead(&team);
      body();
    } catch (...) {
      error = std::current_exception();
    }
    team.dismiss(omp_get_num_threads() - 1);
  }
  if (error) std::rethrow_exception(error);
}

void parallel_for(int64_t tasks, c10::function_ref<void(int64_t)> body, int64_t unit) {
  if (tasks <= 1) {
    ThreadTeam::run_alone(tasks, body);
    return;
  }
  with_thread_team([&] {
    ThreadTeam* const team = led_team();
    const LeadScope in_task(nullptr);
    team->run(tasks, unit, body);
  });
}

void parallel_for_blocks(int64_t total, int64_t block, c10::function_ref<void(Range)> body) {
  parallel_for(ceil_div(total, block), [&](int64_t task) {
    body({task * block, std::min(block, total - (task * block))});
  });
}

}  // namespace rollmesh::kernels::cpu
