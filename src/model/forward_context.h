#pragma once

#include <vector>

#include "kernels/kernels.h"
#include "schema/model/model_spec.h"

namespace rollmesh::model {

using kernels::Tensor;

class Adapter;

// Pieces of sequences, laid end to end with no padding.
struct PackedBatch {
  std::vector<int64_t> ids;
  std::vector<kernels::Segment> segments;
};

// The rows of a base model's batch to which one served LoRA adapter applies.
struct AdaptedRows {
  Range rows;
  const Adapter* adapter;
};

// The angles of one rotary embedding, each [tokens, head size / 2].
struct RopeTable {
  Tensor cos;
  Tensor sin;
};

// What all blocks share in one pass over a batch. Its tensors are on the device, and have a row per
// token.
struct ForwardContext {
  ForwardContext() = default;
  ForwardContext(const schema::ModelSpec& spec, const kernels::Kernels& kernels,
                 const PackedBatch& batch);

  // The tensors that blocks read. A captured GPU graph gets fresh values for exactly these.
  [[nodiscard]] std::vector<Tensor> block_inputs() const;
  // The inverse of `block_inputs`.
  static ForwardContext from_block_inputs(std::span<const kernels::Segment> segments,
                                          std::span<const Tensor> inputs);

  std::vector<kernels::Segment> segments;
  std::vector<AdaptedRows> adapted;  // only for passes that have no backward pass
  Tensor ids;
  Tensor positions;
  Tensor slots;                  // where each token's state goes in the KV cache
  std::vector<RopeTable> ropes;  // one for each of `Architecture::ropes`
};

}  // namespace rollmesh::model
