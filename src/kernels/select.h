#pragma once

#include <memory>
#include <string>
#include <vector>

#include "kernels/kernels.h"

namespace rollmesh::kernels {

// The kernels that this machine can run on the device, fastest first. The last is "reference".
std::vector<std::string> available(at::Device device);

// `name` is one of those, or "auto" for the fastest.
std::shared_ptr<const Kernels> select(at::Device device, const std::string& name,
                                      const GraphCapture& capture = {});

}  // namespace rollmesh::kernels
