#pragma once

#include <functional>
#include <map>
#include <string>

#include "kernels/kernels.h"
#include "spec/partition.h"

// Between a checkpoint's named tensors and the flat values of a partition.
namespace rollmesh::model {

using kernels::Tensor;

// Tensors under their Hugging Face names, read one at a time.
struct Source {
  std::map<std::string, spec::Shape> shapes;
  std::function<Tensor(const std::string& name)> read;
};

// Calls `write` for each tensor in turn, with a flat copy of its own. Throws InputError if the
// source does not hold exactly this model.
void unpack(const spec::Model& model, const spec::Partition& partition, const Source& source,
            const std::function<void(const spec::Place&, Tensor)>& write);

// The other way round. Its tensors may be views of what `read` returns.
Source pack(const spec::Partition& partition, std::function<Tensor(const spec::Place&)> read);

}  // namespace rollmesh::model
