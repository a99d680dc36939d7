#pragma once

#include <memory>
#include <string>
#include <vector>

#include "kernels/kernels.h"

namespace rollmesh::kernels {

// The names of the implementations that this machine can run on the device, fastest first. The last
// is always "reference".
std::vector<std::string> available_kernels(at::Device device);

// Creates the implementation called `name`, or the fastest for "auto". Throws InputError if the
// machine cannot run it. The CUDA kernels use `capture` to record graphs.
std::shared_ptr<const Kernels> select(at::Device device, const std::string& name,
                                      const GraphCapture& capture = {});

}  // namespace rollmesh::kernels
