#include "kernels/select.h"

#include <iostream>

#include "base/error.h"
#include "kernels/cpu/kernels.h"
#include "kernels/cuda/kernels.h"

namespace rollmesh::kernels {
namespace {

std::vector<std::shared_ptr<Kernels>> candidates(at::Device device) {
  std::vector<std::shared_ptr<Kernels>> all;
  if (device.is_cpu()) {
    for (const cpu::Variant* variant : cpu::supported_variants()) {
      all.push_back(std::make_shared<cpu::Kernels>(*variant));
    }
  }
  if (device.is_cuda()) all.push_back(std::make_shared<cuda::Kernels>(device));
  all.push_back(std::make_shared<reference::Kernels>(device));
  return all;
}

}  // namespace

std::vector<std::string> available(at::Device device) {
  std::vector<std::string> names;
  for (const auto& kernels : candidates(device)) names.push_back(kernels->name());
  return names;
}

std::shared_ptr<const Kernels> select(at::Device device, const std::string& name) {
  for (const auto& kernels : candidates(device)) {
    if (name != "auto" && name != kernels->name()) continue;
    // They have never run on a GPU.
    if (auto* const fused = dynamic_cast<cuda::Kernels*>(kernels.get())) {
      for (const std::string& warning : fused->check()) std::cerr << "warning: " << warning << '\n';
    }
    return kernels;
  }
  throw InputError(concat("kernels is ", name, ", but on ", device, " this machine runs ",
                          join(available(device)), ". Use one of these, or auto."));
}

}  // namespace rollmesh::kernels
