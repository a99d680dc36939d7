#pragma once

#include <functional>
#include <string>

#include "kernels/kernels.h"
#include "schema/model/checkpoint.h"

// Converts between a checkpoint's named tensors and the model's fused weights.
namespace rollmesh::model {

using kernels::Tensor;

// Tensors under their Hugging Face names. Each is read only when it is asked for.
struct StateDict {
  schema::TensorShapes shapes;
  std::function<Tensor(const std::string& name)> read;
};

// The rectangle of a weight that one tensor of a checkpoint holds.
struct ParamRegion {
  int64_t param;  // an index into `schema::list_params`
  schema::Rect rect;
};

// Calls `write` for each tensor of the state dict, with the region of the weight that it fills and
// its values as a matrix of that shape. The matrix may be a view of the tensor. Throws InputError
// if the state dict does not match the model (see `schema::match_checkpoint`).
void read_state_dict(const schema::ModelSpec& spec, const StateDict& state_dict,
                     const std::function<void(const ParamRegion&, const Tensor&)>& write);

// The inverse of `read_state_dict`. Its tensors may be views of the matrices that `read` returns.
StateDict make_state_dict(const schema::ModelSpec& spec,
                          std::function<Tensor(const ParamRegion&)> read);

}  // namespace rollmesh::model
