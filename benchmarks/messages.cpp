// Times commands, tensor hand-off or joining between real processes on loopback, and prints JSON.
// Usage: rollmesh_messages calls|tensor|join WORKERS
#include <sys/prctl.h>
#include <sys/wait.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <cstring>
#include <iostream>

#include "comm/buffers.h"
#include "control/worker.h"
#include "control/worker_group.h"

namespace rollmesh {
namespace {

constexpr int64_t tensor_bytes = int64_t{256} * 1024 * 1024;

cluster::Rendezvous rendezvous(int port, int64_t workers) {
  return {"127.0.0.1", port, workers, "benchmark", "", "", Seconds(120), Seconds(120)};
}

void serve(int port, int64_t workers, int64_t rank) {
  control::Worker worker(comm::open_network_mailbox(
      cluster::Membership::join(rendezvous(port, workers), {{rank}, 1}, [] {}), [] {}));
  const comm::Buffers buffers;
  control::Calls calls;
  calls["nothing"] = [](control::Request&) {};
  calls["make"] = [&](control::Request& request) {
    const at::Tensor tensor =
        request.arguments() ? buffers.take(tensor_bytes) : at::empty(tensor_bytes, at::kByte);
    std::memset(tensor.data_ptr(), 7, tensor_bytes);
    request.answer({}, 0, control::Message{.tensors = {tensor}});
  };
  calls["fetch"] = [&](control::Request& request) {
    const at::Tensor tensor = worker.fetch(request.arguments()).tensors.at(0);
    TORCH_CHECK(tensor[0].item<int>() == 7 && tensor[tensor_bytes - 1].item<int>() == 7);
  };
  worker.serve(calls);
}

template <class Action>
double seconds(const Action& action) {
  const Stopwatch watch;
  action();
  return watch.seconds();
}

double median(std::vector<double> times) {
  std::ranges::sort(times);
  return times[times.size() / 2];
}

Json time_calls(const control::WorkerGroup& group) {
  std::vector<double> times(5000);
  std::ranges::generate(times, [&] { return seconds([&] { group.all("nothing", {}).get(); }); });
  return {{"call", median(times)}};
}

// From one worker to another, in turns with a memcpy between warm buffers in huge pages.
Json time_tensor(const control::WorkerGroup& group) {
  const comm::Buffers buffers;
  const std::array copies = {buffers.take(tensor_bytes).fill_(1),
                             buffers.take(tensor_bytes).fill_(2)};
  const spec::Held pooled = group.one(0, "make", {true}).next().kept;
  const spec::Held plain = group.one(0, "make", {false}).next().kept;
  std::map<std::string, std::vector<double>> times;
  for (int round = 0; round < 15; ++round) {
    times["memcpy"].push_back(
        seconds([&] { std::memcpy(copies[0].data_ptr(), copies[1].data_ptr(), tensor_bytes); }));
    times["pooled"].push_back(seconds([&] { group.one(1, "fetch", {*pooled}).get(); }));
    times["plain"].push_back(seconds([&] { group.one(1, "fetch", {*plain}).get(); }));
  }
  Json result;
  for (const auto& [name, each] : times) result[name] = median(each);
  return result;
}

Json lead(const std::string& mode, int64_t workers, int ports) {
  const Stopwatch watch;
  const cluster::Server server("127.0.0.1", 0);
  const std::vector<int> port(workers, server.port());
  TORCH_CHECK(write(ports, port.data(), std::span(port).size_bytes()) > 0);
  const auto membership = cluster::Membership::lead(rendezvous(server.port(), workers), [] {});
  const double joined = watch.seconds();
  control::Pool pool(comm::open_network_mailbox(membership, [] {}));
  const control::WorkerGroup group(pool);
  group.all("nothing", {}).get();
  Json result = {{"joined", joined}, {"answered", watch.seconds()}};
  if (mode != "join") result = mode == "calls" ? time_calls(group) : time_tensor(group);
  pool.close("");
  return result;
}

// The workers exist before the clock starts, and wait to be told the port.
void run(const std::string& mode, int64_t workers) {
  std::array<int, 2> ports = {};
  TORCH_CHECK(pipe(ports.data()) == 0);
  for (int64_t rank = 0; rank < workers; ++rank) {
    if (fork() != 0) continue;
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    if (int port = 0; read(ports[0], &port, sizeof port) > 0) serve(port, workers, rank);
    _exit(0);
  }
  std::cout << lead(mode, workers, ports[1]) << '\n';
  while (wait(nullptr) > 0) {
  }
}

}  // namespace
}  // namespace rollmesh

int main(int count, char** arguments) {  // NOLINT(*-exception-escape, *-const-correctness)
  if (count != 3) {
    std::cerr << "usage: rollmesh_messages calls|tensor|join WORKERS\n";
    return 2;
  }
  rollmesh::run(arguments[1], std::stoll(arguments[2]));
}
