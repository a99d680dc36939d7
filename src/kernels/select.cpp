#include "kernels/select.h"

#include <iostream>

#include "base/error.h"
#include "kernels/cpu/kernels.h"
#include "kernels/cuda/kernels.h"

namespace rollmesh::kernels {
namespace {

void print_warning(const std::string& warning) { std::cerr << "warning: " << warning << '\n'; }

std::vector<std::shared_ptr<Kernels>> candidates(at::Device device,
                                                 const GraphCapture& capture = {}) {
  std::vector<std::shared_ptr<Kernels>> all;
  if (device.is_cpu()) {
    for (const cpu::SimdVariant* variant : cpu::supported_variants()) {
      all.push_back(std::make_shared<cpu::Kernels>(*variant));
    }
  }
  // Tests pass a `capture` with a CPU device, to run the CUDA kernels' logic without a GPU.
  if (device.is_cuda() || capture)
    all.push_back(std::make_shared<cuda::Kernels>(device, print_warning, capture));
  all.push_back(std::make_shared<reference::Kernels>(device));
  return all;
}

}  // namespace

std::vector<std::string> available_kernels(at::Device device) {
  std::vector<std::string> names;
  for (const auto& kernels : candidates(device)) names.push_back(kernels->name());
  return names;
}

std::shared_ptr<const Kernels> select(at::Device device, const std::string& name,
                                      const GraphCapture& capture) {
  for (const auto& kernels : candidates(device, capture)) {
    if (name != "auto" && name != kernels->name()) continue;
    // The CUDA kernels have never run on a GPU, so they are compared with the reference before use.
    if (const auto* fused = dynamic_cast<const cuda::Kernels*>(kernels.get())) fused->self_check();
    return kernels;
  }
  throw InputError(concat("kernels is ", name, ", but on ", device, " this machine runs ",
                          join(available_kernels(device)), ". Use one of these, or auto."));
}

}  // namespace rollmesh::kernels
