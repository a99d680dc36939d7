#pragma once

#include <c10/util/FunctionRef.h>

#include <atomic>
#include <exception>
#include <vector>

#include "base/integers.h"

namespace rollmesh::kernels::cpu {

// Hands out tasks to a leader thread and its assistants.
//
// `run` waits only for tasks that have been started. An assistant that loses its core between two
// tasks therefore holds nobody up, as it would at an OpenMP barrier.
// Each thread starts on its own consecutive share of the tasks, so that it reads memory in long
// runs, and then takes tasks from the others' shares.
class ThreadTeam {
 public:
  using Task = c10::function_ref<void(int64_t)>;

  explicit ThreadTeam(int64_t threads);

  // Runs task(0) to task(count - 1), and rethrows the first exception. Each share starts at a
  // multiple of `unit`, and its tasks start in order. Only the leader, which is thread 0, calls it.
  void run(int64_t count, int64_t unit, Task task);
  // Runs the tasks in order on this thread, with the same arithmetic as `run`.
  static void run_alone(int64_t count, Task task);
  // Works on the tasks of every `run` until `dismiss` is called.
  void assist(int64_t thread);
  // Returns once that many assistants have left `assist`.
  void dismiss(int assistants);

 private:
  struct alignas(64) Share {
    std::atomic<int64_t> unclaimed = 0;
    // A thread may read these two only while it holds a task that it has claimed.
    int64_t end = 0;
    Task task;
  };

  void find_own_cpu(int64_t thread);
  void work(int64_t thread);
  void report(int finished);
  void wait_until_finished();

  std::vector<Share> shares_;
  std::vector<std::atomic<int>> cpus_;  // where each thread ran last
  std::exception_ptr error_;
  std::atomic_flag has_error_;
  alignas(64) std::atomic<int> round_ = 0;  // changes with each `run`, and is -1 after `dismiss`
  alignas(64) std::atomic<int> unfinished_ = 0;
};

}  // namespace rollmesh::kernels::cpu
