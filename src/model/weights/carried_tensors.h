#pragma once

#include "model/weights/state_dict.h"

namespace rollmesh::model {

// Returns some tensors of a checkpoint's files, of any dtype, such that saving copies them bit for
// bit. Only a quantised tensor is converted, like any weight.
StateDict carry_tensors(const StateDict& source, const std::vector<std::string>& names);

// Returns the tensors of a saved model: the model's `weights` under the names that they have in the
// `source` checkpoint, and the source's tensors that the model carries over (see
// `Architecture::carried_tensors`). A tensor of `weights` replaces a carried one of its name.
StateDict add_carried_tensors(const schema::ModelSpec& spec, const StateDict& source,
                              StateDict weights);

}  // namespace rollmesh::model
