// Times commands, tensor transfers or job start-up between real processes on loopback, and prints
// the results as JSON.
// Usage: rollmesh_messages calls|tensor|join WORKERS
#include <ATen/ops/empty.h>

#include <cstring>

#include "comm/buffer_pool.h"
#include "processes.h"

namespace rollmesh::benchmarks {
namespace {

constexpr int64_t tensor_bytes = int64_t{256} * 1024 * 1024;

void serve(control::Worker& worker) {
  const comm::BufferPool buffers;
  control::CommandHandlers handlers;
  handlers["nothing"] = [](control::Command&) {};
  handlers["make"] = [&](control::Command& command) {
    const at::Tensor tensor =
        command.arguments() ? buffers.allocate(tensor_bytes) : at::empty(tensor_bytes, at::kByte);
    std::memset(tensor.data_ptr(), 7, tensor_bytes);
    command.respond({}, 0, control::Message{.tensors = {tensor}});
  };
  handlers["fetch"] = [&](control::Command& command) {
    const at::Tensor tensor = worker.fetch(command.arguments()).tensors.at(0);
    TORCH_CHECK(tensor[0].item<int>() == 7 && tensor[tensor_bytes - 1].item<int>() == 7);
  };
  worker.serve(handlers);
}

// Returns the median round-trip time of an empty command to all workers.
Json time_calls(const control::WorkerGroup& group) {
  std::vector<double> times(5000);
  std::ranges::generate(times,
                        [&] { return seconds([&] { group.run_on_all("nothing", {}).get(); }); });
  return {{"call", median(times)}};
}

// Times the fetch of a tensor by one worker from another, for a source in a BufferPool and for one
// from torch's allocator. As a baseline, each round also times a memcpy between resident buffers in
// huge pages.
Json time_tensor(const control::WorkerGroup& group) {
  const comm::BufferPool buffers;
  const std::array copies = {buffers.allocate(tensor_bytes).fill_(1),
                             buffers.allocate(tensor_bytes).fill_(2)};
  const schema::ResultRef pooled = group.run_on_replica(0, "make", {true}).next().result;
  const schema::ResultRef plain = group.run_on_replica(0, "make", {false}).next().result;
  std::map<std::string, std::vector<double>> times;
  for (int round = 0; round < 15; ++round) {
    times["memcpy"].push_back(
        seconds([&] { std::memcpy(copies[0].data_ptr(), copies[1].data_ptr(), tensor_bytes); }));
    times["pooled"].push_back(seconds([&] { group.run_on_replica(1, "fetch", {*pooled}).get(); }));
    times["plain"].push_back(seconds([&] { group.run_on_replica(1, "fetch", {*plain}).get(); }));
  }
  Json result;
  for (const auto& [name, each] : times) result[name] = median(each);
  return result;
}

void run(const std::string& mode, int64_t workers) {
  run_job(workers, serve, [&](control::WorkerPool& pool, const Json& startup_times) {
    const control::WorkerGroup group(pool);
    if (mode == "join") return startup_times;
    return mode == "calls" ? time_calls(group) : time_tensor(group);
  });
}

}  // namespace
}  // namespace rollmesh::benchmarks

int main(int count, char** arguments) {  // NOLINT(*-exception-escape, *-const-correctness)
  if (count != 3) {
    std::cerr << "usage: rollmesh_messages calls|tensor|join WORKERS\n";
    return 2;
  }
  rollmesh::benchmarks::run(arguments[1], std::stoll(arguments[2]));
}
