#pragma once

#include <functional>
#include <string>

#include "comm/process_group.h"
#include "kernels/kernels.h"
#include "schema/model/model_spec.h"

namespace rollmesh::model {

using kernels::Tensor;

// What modules and blocks are built from, besides their specs.
struct ModuleContext {
  const kernels::Kernels& kernels;
  const comm::ProcessGroup& tp_group;
  schema::Coordinate tp;                  // decides which part of each weight this rank has
  std::vector<int64_t> matched_tp_sizes;  // see `schema::Placement`
  schema::LoraSpec lora;
  // This rank's part of a weight, whether it is the model's own or its LoRA base's. The tensors are
  // undefined if the rank holds none of it.
  std::function<kernels::Parameter(const std::string& module, schema::ParamKind kind)> find_param;
  bool bfloat16 = false;  // whether the matrices are stored in bfloat16
  // The replicas among which the routed experts are divided, or null if this one has them all.
  const comm::ProcessGroup* ep_group = nullptr;

  [[nodiscard]] kernels::WeightAndBias find_weight_and_bias(const std::string& module) const {
    return {find_param(module, schema::ParamKind::weight),
            find_param(module, schema::ParamKind::bias)};
  }
};

}  // namespace rollmesh::model
