#pragma once

#include <functional>
#include <map>
#include <string>

#include "kernels/kernels.h"
#include "schema/model/param_spec.h"

// Between a checkpoint's named tensors and the decoder's weights.
namespace rollmesh::model {

using kernels::Tensor;

// Tensors under their Hugging Face names, read one at a time.
struct StateDict {
  std::map<std::string, schema::Shape> shapes;
  std::function<Tensor(const std::string& name)> read;
};

// A tensor of a checkpoint, as a box of one of `schema::list_params`.
struct ParamRegion {
  int64_t param;
  schema::Rect rect;
};

// Calls `write` for each tensor in turn, with a matrix of that box's shape. It may be a view of
// what the source returned. Throws InputError if the source does not hold exactly this model.
void read_state_dict(const schema::ModelSpec& model, const StateDict& source,
                     const std::function<void(const ParamRegion&, const Tensor&)>& write);

// The other way round. Its tensors may be views of what `read` returns.
StateDict make_state_dict(const schema::ModelSpec& model,
                          std::function<Tensor(const ParamRegion&)> read);

}  // namespace rollmesh::model
