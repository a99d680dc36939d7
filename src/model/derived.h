#pragma once

#include "model/source.h"

// Tensors that no checkpoint holds: the starting values of new weights, and merged ones.
namespace rollmesh::model {

// With a scalar head of zeros, unless it has one.
Source add_scalar_head(const spec::Model& model, Source source);

// Adapters that change nothing yet, drawn as PEFT draws them. A scalar head and the rows of
// trainable tokens are those of `base`.
Source draw_adapters(const spec::Model& model, const Source& base, int64_t seed);

// The weights of a model without LoRA that computes the same, in float32.
Source merge_adapters(const spec::Model& model, const Source& base, const Source& adapters);

}  // namespace rollmesh::model
