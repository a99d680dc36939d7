#pragma once

#include <vector>

#include "kernels/kernels.h"
#include "schema/model/model_spec.h"

namespace rollmesh::model {

using kernels::Tensor;

class Layer;
class TrainableTokens;

// Rows of a base model's pass to which a LoRA adapter applies.
struct Adapted {
  Range rows;
  const std::vector<Layer>* layers;
  const TrainableTokens* embedding;
};

// Pieces of sequences, laid end to end with no padding.
struct PackedBatch {
  std::vector<int64_t> ids;
  std::vector<kernels::Segment> segments;
};

// What every layer needs to know about the tokens of one pass, on the device.
struct ForwardContext {
  ForwardContext() = default;
  ForwardContext(const schema::ModelSpec& model, const kernels::Kernels& kernels,
                 const PackedBatch& packed);

  std::vector<kernels::Segment> segments;
  std::vector<Adapted> adapted;  // forward only
  // Each with a row per token.
  Tensor ids;
  Tensor positions;
  Tensor slots;  // where its key and value go
  Tensor cos;    // undefined without rope
  Tensor sin;
};

}  // namespace rollmesh::model
