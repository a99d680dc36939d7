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

// The cosines and sines of one rotary embedding (RoPE), each [tokens, head size / 2].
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

  // The tensors that blocks read. A replay of a captured CUDA graph gets new values for these
  // tensors of the context, and for no others.
  [[nodiscard]] std::vector<Tensor> block_inputs() const;
  // The inverse of `block_inputs`.
  static ForwardContext from_block_inputs(std::span<const kernels::Segment> segments,
                                          std::span<const Tensor> inputs);

  std::vector<kernels::Segment> segments;
  // The served LoRA adapters of the batch's rows. It must be empty if a backward pass follows.
  std::vector<AdaptedRows> adapted;
  Tensor ids;
  Tensor positions;
  Tensor slots;                  // where each token's state goes in the KV cache
  std::vector<RopeTable> ropes;  // one for each of `Architecture::ropes`
};

}  // namespace rollmesh::model
