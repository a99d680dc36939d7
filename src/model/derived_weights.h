#pragma once

#include "model/state_dict.h"

// Tensors that no checkpoint holds: the starting values of new weights, and merged ones.
namespace rollmesh::model {

// With a scalar head of zeros, unless it has one.
StateDict add_scalar_head(const schema::ModelSpec& model, StateDict source);

// Adapters that change nothing yet, drawn as PEFT draws them. A scalar head and the rows of
// trainable tokens are those of `base`.
StateDict init_adapters(const schema::ModelSpec& model, const StateDict& base, int64_t seed);

// The weights of a model without LoRA that computes the same, in float32.
StateDict merge_adapters(const schema::ModelSpec& model, const StateDict& base,
                         const StateDict& adapters);

}  // namespace rollmesh::model
