#pragma once

#include <sched.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <iostream>

#include "control/worker.h"
#include "control/worker_group.h"

// Helpers for benchmarks that time a job of real processes on loopback.
namespace rollmesh::benchmarks {

template <class Action>
double seconds(const Action& action) {
  const Stopwatch watch;
  action();
  return watch.seconds();
}

inline double median(std::vector<double> times) {
  std::ranges::sort(times);
  return times[times.size() / 2];
}

// Pins this process to its share of the CPUs, as the launcher does. If there are more workers than
// CPUs, several workers share one.
inline void pin(int64_t rank, int64_t workers) {
  cpu_set_t cpus;
  sched_getaffinity(0, sizeof cpus, &cpus);
  const int64_t count = CPU_COUNT(&cpus);
  const int64_t first = rank * count / workers;
  const int64_t end = std::max(first + 1, (rank + 1) * count / workers);
  for (int64_t cpu = 0, index = 0; index < count; ++cpu) {
    if (!CPU_ISSET(cpu, &cpus)) continue;
    if (index < first || index >= end) CPU_CLR(cpu, &cpus);
    ++index;
  }
  sched_setaffinity(0, sizeof cpus, &cpus);
}

// Forks the workers, runs `serve` in each and `run_controller` in this process, and prints the JSON
// that `run_controller` returns. `startup_times` holds the seconds until all workers had joined and
// until they had responded to a first command. Both exclude the time to fork.
inline void run_job(
    int64_t workers, const std::function<void(control::Worker&)>& serve,
    const std::function<Json(control::WorkerPool&, const Json& startup_times)>& run_controller) {
  const auto rendezvous = [&](int port) {
    return cluster::Rendezvous{"127.0.0.1", port, workers,      "benchmark",
                               "",          "",   Seconds(120), Seconds(120)};
  };
  std::array<int, 2> port_pipe = {};
  TORCH_CHECK(pipe(port_pipe.data()) == 0);
  for (int64_t rank = 0; rank < workers; ++rank) {
    if (fork() != 0) continue;
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    pin(rank, workers);
    if (int port = 0; read(port_pipe[0], &port, sizeof port) > 0) {
      control::Worker worker(comm::open_network_mailbox(
          cluster::Membership::join(rendezvous(port), {{rank}, 1}, [] {}), [] {}));
      serve(worker);
    }
    _exit(0);
  }

  const Stopwatch watch;
  const cluster::StoreServer server("127.0.0.1", 0);
  const std::vector<int> port(workers, server.port());
  TORCH_CHECK(write(port_pipe[1], port.data(), std::span(port).size_bytes()) > 0);
  const auto membership =
      cluster::Membership::start_as_controller(rendezvous(server.port()), [] {});
  const double joined = watch.seconds();
  control::WorkerPool pool(comm::open_network_mailbox(membership, [] {}));
  control::WorkerGroup(pool).run_on_all("nothing", {}).get();
  std::cout << run_controller(pool, {{"joined", joined}, {"answered", watch.seconds()}}) << '\n';
  pool.close("");
  while (wait(nullptr) > 0) {
  }
}

}  // namespace rollmesh::benchmarks
