#include "calls/calibrate.h"

#include "calls/wire.h"
#include "control/worker_group.h"
#include "kernels/device_speeds.h"
#include "kernels/select.h"

namespace rollmesh::kernels {
ROLLMESH_JSON(DeviceSpeeds, flops, narrow_flops, bandwidth, attention_flops, decoding_flops, logits,
              weights, host_link, int8_speedup, int4_speedup, wide_tokens, narrow_tokens, inputs,
              outputs)
}  // namespace rollmesh::kernels

namespace rollmesh::calls {
namespace {

// Returns how many times per second `work` runs, after one warm-up. The number of runs is fixed,
// and not the duration, because all workers must join the same number of collectives.
template <class Work>
double runs_per_second(int runs, const Work& work) {
  work();
  const Stopwatch watch;
  for (int run = 0; run < runs; ++run) work();
  return runs / watch.seconds();
}

void measure_links(WorkerState& state, const kernels::Kernels& kernels,
                   const schema::DeviceMesh& all_workers, Json& speeds) {
  const int64_t count = all_workers.shape.dp;
  const comm::ProcessGroup small_group =
      state.worker.process_group(all_workers, schema::Axis::dp, !kernels.is_on_host());
  const auto sums_per_second = [&](int runs, int64_t values) {
    return runs_per_second(runs, [&] {
      std::ignore =
          small_group.all_reduce(kernels.empty({values}, at::kFloat).zero_())[0].item<float>();
    });
  };
  speeds["sums"] = sums_per_second(100, 1024);
  if (kernels.is_on_host()) {
    // Each worker sends all its values to every other. In all they are about the residual stream
    // of a micro-batch.
    const int64_t values = ceil_div(int64_t{256} * 1024, count - 1);
    speeds["sum_link"] = real(values * (count - 1)) * sizeof(float) * sums_per_second(50, values);
  }
  const comm::ProcessGroup backend_group =
      state.worker.process_group(all_workers, schema::Axis::dp, true);
  const model::Tensor slice = kernels.empty({schema::bucket_values / 2 / count}, at::kFloat);
  const model::Tensor full = kernels.empty({slice.numel() * count}, at::kFloat).zero_();
  speeds["link"] =
      2 * static_cast<double>(full.nbytes() - slice.nbytes()) * runs_per_second(4, [&] {
        backend_group.reduce_scatter(slice, full)();
        backend_group.all_gather(full)();
        std::ignore = full[0].item<float>();
      });
  const int64_t rank = state.worker.rank();
  const model::Tensor arrived = kernels.empty(full.sizes(), at::kFloat);
  speeds["messages"] = static_cast<double>(full.nbytes()) * runs_per_second(4, [&] {
                         state.worker.send((rank + 1) % count, "probe", {.tensors = {full}});
                         const auto received = state.worker.receive(
                             "probe", (rank + count - 1) % count, comm::peer_timeout);
                         if (!received)
                           throw comm::PeerError("a worker never joined the measuring of links.");
                         arrived.copy_(received->message.tensors.at(0));
                       });
}

}  // namespace

std::map<std::string, double> calibrate(control::WorkerPool& pool, bool bfloat16) {
  const control::WorkerGroup all_workers(pool);
  std::map<std::string, double> slowest;
  for (const control::Response& response :
       all_workers.run_on_all("calibrate", {{{"bfloat16", bfloat16}, {"mesh", all_workers.mesh()}}})
           .get()) {
    for (const auto& [name, value] : response.value.body.get<std::map<std::string, double>>()) {
      double& lowest = slowest.try_emplace(name, value).first->second;
      lowest = std::min(lowest, value);
    }
  }
  return slowest;
}

control::CommandHandlers calibration_handlers(WorkerState& state) {
  const auto measure = [&state](control::Command& command) {
    // The benchmark uses separate kernels, so that its buffers are freed when it ends.
    const auto kernels = kernels::select(state.local_device.device, state.kernels->name(),
                                         state.local_device.gpu_runtime);
    const schema::DeviceMesh all_workers = command.arguments().at("mesh");
    Json speeds = Json::object();
    if (all_workers.shape.dp > 1) measure_links(state, *kernels, all_workers, speeds);
    speeds.update(kernels::measure_speeds(*kernels, command.arguments().at("bfloat16")));
    command.respond({speeds});
  };
  return {{"calibrate", measure}};
}

}  // namespace rollmesh::calls
