#include "calls/devices.h"

#include <algorithm>

#include "kernels/select.h"

namespace rollmesh::calls {

ROLLMESH_JSON(DeviceCapabilities, type, kernels, bfloat16_is_faster, free_bytes, efficient_tokens,
              is_fused, is_exact, host_bytes)

DeviceCapabilities open_devices(const control::WorkerGroup& everyone, const std::string& device,
                                const std::string& kernels) {
  const std::vector<control::Response> offers = everyone.run_on_all("open_device", {device}).get();
  std::vector<std::string> shared = offers.front().value.body;
  for (const control::Response& offer : offers) {
    const std::vector<std::string> names = offer.value.body;
    std::erase_if(shared,
                  [&](const std::string& name) { return std::ranges::count(names, name) == 0; });
  }

  const std::vector<control::Response> answers =
      everyone.run_on_all("open_kernels", {kernels == "auto" ? shared.at(0) : kernels}).get();
  DeviceCapabilities all = answers.front().value.body;
  for (const control::Response& answer : answers) {
    const DeviceCapabilities one = answer.value.body;
    if (one.type != all.type) {
      throw InputError(concat("worker 0 runs on ", all.type, ", but worker ", answer.worker, " on ",
                              one.type, ". Give each worker a GPU, or set `device: cpu`."));
    }
    all.bfloat16_is_faster &= one.bfloat16_is_faster;
    all.free_bytes = std::min(all.free_bytes, one.free_bytes);
    all.host_bytes = std::min(all.host_bytes, one.host_bytes);
  }
  return all;
}

control::CommandHandlers device_handlers(WorkerState& host) {
  control::CommandHandlers calls;
  calls["open_device"] = [&](control::Command& request) {
    host.hardware = host.platform.open_device(request.arguments());
    request.respond({kernels::available(host.hardware.device)});
  };
  calls["open_kernels"] = [&](control::Command& request) {
    const auto& [device, free_bytes, has_bfloat16, capture, host_bytes] = host.hardware;
    host.kernels = kernels::select(device, request.arguments(), capture);
    request.respond({DeviceCapabilities{
        .type = c10::DeviceTypeName(device.type(), /*lower_case=*/true),
        .kernels = host.kernels->name(),
        .bfloat16_is_faster = has_bfloat16 && host.kernels->bfloat16_is_faster(),
        .free_bytes = free_bytes,
        .efficient_tokens = host.kernels->efficient_tokens(),
        .is_fused = host.kernels->is_fused(),
        .is_exact = host.kernels->is_exact(),
        .host_bytes = host_bytes}});
  };
  return calls;
}

}  // namespace rollmesh::calls
