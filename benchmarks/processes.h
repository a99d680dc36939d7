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

// A job of real processes on loopback, and how to time it.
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

// As the launcher does: workers split the processors, or take turns on them.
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

// Prints what `lead` returns. It is told how long joining took: the workers exist before that clock
// starts, and wait to be told the port.
inline void run_job(int64_t workers, const std::function<void(control::Worker&)>& serve,
                    const std::function<Json(control::WorkerPool&, const Json& start)>& lead) {
  const auto rendezvous = [&](int port) {
    return cluster::Rendezvous{"127.0.0.1", port, workers,      "benchmark",
                               "",          "",   Seconds(120), Seconds(120)};
  };
  std::array<int, 2> ports = {};
  TORCH_CHECK(pipe(ports.data()) == 0);
  for (int64_t rank = 0; rank < workers; ++rank) {
    if (fork() != 0) continue;
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    pin(rank, workers);
    if (int port = 0; read(ports[0], &port, sizeof port) > 0) {
      control::Worker worker(comm::open_network_mailbox(
          cluster::Membership::join(rendezvous(port), {{rank}, 1}, [] {}), [] {}));
      serve(worker);
    }
    _exit(0);
  }

  const Stopwatch watch;
  const cluster::StoreServer server("127.0.0.1", 0);
  const std::vector<int> port(workers, server.port());
  TORCH_CHECK(write(ports[1], port.data(), std::span(port).size_bytes()) > 0);
  const auto membership =
      cluster::Membership::start_as_controller(rendezvous(server.port()), [] {});
  const double joined = watch.seconds();
  control::WorkerPool pool(comm::open_network_mailbox(membership, [] {}));
  control::WorkerGroup(pool).run_on_all("nothing", {}).get();
  std::cout << lead(pool, {{"joined", joined}, {"answered", watch.seconds()}}) << '\n';
  pool.close("");
  while (wait(nullptr) > 0) {
  }
}

}  // namespace rollmesh::benchmarks
