#pragma once

#include <functional>
#include <map>
#include <string>

#include "kernels/kernels.h"
#include "spec/weights.h"

// Between a checkpoint's named tensors and the decoder's weights.
namespace rollmesh::model {

using kernels::Tensor;

// Tensors under their Hugging Face names, read one at a time.
struct Source {
  std::map<std::string, spec::Shape> shapes;
  std::function<Tensor(const std::string& name)> read;
};

// A tensor of a checkpoint, as a box of one of `spec::list_weights`.
struct Stored {
  int64_t weight;
  spec::Box box;
};

// Calls `write` for each tensor in turn, with a matrix of that box's shape. It may be a view of
// what the source returned. Throws InputError if the source does not hold exactly this model.
void unpack(const spec::Model& model, const Source& source,
            const std::function<void(const Stored&, const Tensor&)>& write);

// The other way round. Its tensors may be views of what `read` returns.
Source pack(const spec::Model& model, std::function<Tensor(const Stored&)> read);

}  // namespace rollmesh::model
