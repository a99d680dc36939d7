#pragma once

#include "model/weights/state_dict.h"

// Tensors that no checkpoint holds: the initial values of new weights, and merged weights.
namespace rollmesh::model {

// Adds a scalar head of zeros, unless the state dict has one.
StateDict add_scalar_head(const schema::ModelSpec& spec, StateDict state_dict);

// Initialises a LoRA adapter as PEFT does, with random A and zero B, so that it does not yet change
// the model's output. Weights that train whole and the rows of trainable tokens start as copies of
// those in `base`.
StateDict init_adapters(const schema::ModelSpec& spec, const StateDict& base, int64_t seed);

// Merges an adapter into its base. The result is in float32, and in the base's format.
StateDict merge_adapters(const schema::ModelSpec& spec, const StateDict& base,
                         const StateDict& adapters);

}  // namespace rollmesh::model
