#include "calls/calibrate.h"

#include "calls/wire.h"
#include "control/worker_group.h"
#include "kernels/device_speeds.h"
#include "kernels/select.h"

namespace rollmesh::kernels {
ROLLMESH_JSON(DeviceSpeeds, flops, narrow_flops, bandwidth, attention_flops, decoding_flops, logits,
              weights, host_link, wide_tokens, narrow_tokens, inputs, outputs)
namespace cuda {
ROLLMESH_JSON(PathUsage, fast, plain, failure)
}
}  // namespace rollmesh::kernels

namespace rollmesh::calls {
namespace {

// Every worker must make as many calls, so they are counted and not timed.
template <class Work>
double rate(int runs, const Work& work) {
  work();
  const Stopwatch watch;
  for (int run = 0; run < runs; ++run) work();
  return runs / watch.seconds();
}

void measure_links(WorkerState& host, const kernels::Kernels& kernels,
                   const schema::DeviceMesh& everyone, Json& speeds) {
  const int64_t count = everyone.shape.dp;
  const comm::ProcessGroup messages =
      host.worker.process_group(everyone, schema::Axis::dp, !kernels.is_on_host());
  speeds["sums"] = rate(100, [&] {
    std::ignore = messages.all_reduce(kernels.empty({1024}, at::kFloat).zero_())[0].item<float>();
  });
  const comm::ProcessGroup ring = host.worker.process_group(everyone, schema::Axis::dp, true);
  const model::Tensor slice = kernels.empty({schema::bucket_values / 2 / count}, at::kFloat);
  const model::Tensor whole = kernels.empty({slice.numel() * count}, at::kFloat).zero_();
  speeds["link"] = 2 * static_cast<double>(whole.nbytes() - slice.nbytes()) * rate(4, [&] {
                     ring.reduce_scatter(slice, whole)();
                     ring.all_gather(whole)();
                     std::ignore = whole[0].item<float>();
                   });
  const int64_t rank = host.worker.rank();
  const model::Tensor arrived = kernels.empty(whole.sizes(), at::kFloat);
  speeds["messages"] = static_cast<double>(whole.nbytes()) * rate(4, [&] {
                         host.worker.send((rank + 1) % count, "probe", {.tensors = {whole}});
                         const auto note = host.worker.receive("probe", (rank + count - 1) % count,
                                                               comm::peer_timeout);
                         if (!note)
                           throw comm::PeerError("a worker never joined the measuring of links.");
                         arrived.copy_(note->message.tensors.at(0));
                       });
}

}  // namespace

std::map<std::string, double> calibrate(control::WorkerPool& pool, bool bfloat16) {
  const control::WorkerGroup everyone(pool);
  std::map<std::string, double> least;
  for (const control::Response& answer :
       everyone.run_on_all("calibrate", {{{"bfloat16", bfloat16}, {"mesh", everyone.mesh()}}})
           .get()) {
    for (const auto& [name, value] : answer.value.body.get<std::map<std::string, double>>()) {
      double& lowest = least.try_emplace(name, value).first->second;
      lowest = std::min(lowest, value);
    }
  }
  return least;
}

std::vector<kernels::cuda::Usage> count_fast_paths(control::WorkerPool& pool) {
  std::vector<kernels::cuda::Usage> all(pool.size());
  for (const control::Response& answer :
       control::WorkerGroup(pool).run_on_all("count_fast_paths", {}).get())
    answer.value.body.get_to(all.at(answer.slot));
  return all;
}

control::CommandHandlers calibration_handlers(WorkerState& host) {
  const auto measure = [&host](control::Command& request) {
    // Kernels of its own, whose memory goes when they do.
    const auto kernels =
        kernels::select(host.hardware.device, host.kernels->name(), host.hardware.capture);
    const schema::DeviceMesh everyone = request.arguments().at("mesh");
    Json speeds = Json::object();
    if (everyone.shape.dp > 1) measure_links(host, *kernels, everyone, speeds);
    speeds.update(kernels::measure_speeds(*kernels, request.arguments().at("bfloat16")));
    request.respond({speeds});
  };
  const auto count = [&host](control::Command& request) {
    request.respond({kernels::cuda::find_usage(*host.kernels)});
  };
  return {{"calibrate", measure}, {"count_fast_paths", count}};
}

}  // namespace rollmesh::calls
