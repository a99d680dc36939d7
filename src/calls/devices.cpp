#include "calls/devices.h"

#include <algorithm>

#include "kernels/select.h"

namespace rollmesh::calls {

ROLLMESH_JSON(Devices, type, kernels, bfloat16_is_faster, free_bytes, efficient_tokens, is_fused,
              is_exact, host_bytes)

Devices open_devices(const control::WorkerGroup& everyone, const std::string& device,
                     const std::string& kernels) {
  const std::vector<control::Answer> offers = everyone.all("open_device", {device}).get();
  std::vector<std::string> shared = offers.front().value.body;
  for (const control::Answer& offer : offers) {
    const std::vector<std::string> names = offer.value.body;
    std::erase_if(shared,
                  [&](const std::string& name) { return std::ranges::count(names, name) == 0; });
  }

  const std::vector<control::Answer> answers =
      everyone.all("open_kernels", {kernels == "auto" ? shared.at(0) : kernels}).get();
  Devices all = answers.front().value.body;
  for (const control::Answer& answer : answers) {
    const Devices one = answer.value.body;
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

control::Calls device_calls(Host& host) {
  control::Calls calls;
  calls["open_device"] = [&](control::Request& request) {
    host.hardware = host.platform.open_device(request.arguments());
    request.answer({kernels::available(host.hardware.device)});
  };
  calls["open_kernels"] = [&](control::Request& request) {
    const auto& [device, free_bytes, has_bfloat16, capture, host_bytes] = host.hardware;
    host.kernels = kernels::select(device, request.arguments(), capture);
    request.answer(
        {Devices{.type = c10::DeviceTypeName(device.type(), /*lower_case=*/true),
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
