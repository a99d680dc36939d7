#pragma once

#include "kernels/kernels.h"
#include "model/packed_batch.h"
#include "model/parallel_context.h"
#include "schema/parallel/shard.h"

namespace rollmesh::model {

// The features of the image tokens of one pass, on the device. The default has no image tokens.
class ImageInputs {
 public:
  ImageInputs() = default;
  // Fetches the features, unless the shard has no use for them.
  ImageInputs(const PackedBatch& batch, const schema::ModelSpec& spec, const schema::Shard& shard,
              const kernels::Kernels& kernels, const FetchFeatures& fetch);

  // Whether the shard computes the pass as if it had no image tokens.
  [[nodiscard]] bool empty() const { return !rows_.defined(); }

  // Overwrites the image tokens' rows of the embedded tokens.
  void replace_embeddings(const kernels::Tensor& x) const;
  // Returns the part of the embedded tokens' gradient that belongs to the embedding's weights.
  [[nodiscard]] kernels::Tensor without_image_rows(const kernels::Tensor& grad) const;
  // Adds the features that follow a layer, counted in the whole model, if there are any. The
  // gradient passes through this unchanged.
  [[nodiscard]] kernels::NormedResidual add_after_layer(int64_t layer,
                                                        kernels::NormedResidual stream) const;

 private:
  kernels::Tensor rows_;
  kernels::Tensor features_;  // [rows, 1 + extra layers, hidden]
};

}  // namespace rollmesh::model
