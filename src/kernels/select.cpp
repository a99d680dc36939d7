#include "kernels/select.h"

#include "base/error.h"
#include "kernels/cpu/kernels.h"
#include "kernels/reference/kernels.h"

namespace rollmesh::kernels {
namespace {

std::vector<std::shared_ptr<const Kernels>> candidates(at::Device device) {
  std::vector<std::shared_ptr<const Kernels>> all;
  if (device.is_cpu()) {
    for (const cpu::Variant* variant : cpu::supported_variants()) {
      all.push_back(std::make_shared<cpu::Kernels>(*variant));
    }
  }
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
    if (name == "auto" || name == kernels->name()) return kernels;
  }
  throw InputError(concat("kernels is ", name, ", but on ", device, " this machine runs ",
                          join(available(device)), ". Use one of these, or auto."));
}

}  // namespace rollmesh::kernels
