#pragma once

#include "model/weights.h"

namespace rollmesh::model {

// The rows that a LoRA adapter has in place of some of its base's, in this worker's part of the
// embedding or the head. The base's matrix is only read, so the reference and other adapters can
// share it. Where the shard has no such rows, the base's results stand.
class TrainableTokens {
 public:
  // `role` is the embedding or the head, and `own` is the adapter's weights.
  TrainableTokens(const schema::ModelSpec& model, const schema::Shard& shard,
                  const kernels::Kernels& kernels, const Weights& own, schema::Role role);

  [[nodiscard]] bool is_empty() const { return !rows_.value.defined(); }

  // Overwrites the rows of `x` whose entry of `ids` is one of these tokens.
  void embed(const Tensor& ids, const Tensor& x) const;
  void embed_backward(const Tensor& ids, const Tensor& grad) const;

  // Overwrites these tokens' columns of `logits`, which are those of the shard's vocabulary.
  void project(const Tensor& x, const Tensor& logits) const;
  // The gradient of `x` through the base's `matrix` and these rows. It overwrites `grad`.
  [[nodiscard]] Tensor project_backward(const Tensor& grad, const Tensor& x,
                                        const kernels::WeightAndBias& matrix) const;

 private:
  // The positions in `ids` that hold one of these tokens, and that token's index in `rows_`.
  [[nodiscard]] std::pair<Tensor, Tensor> find(const Tensor& ids) const;

  const kernels::Kernels& kernels_;
  kernels::Parameter rows_;
  Tensor ids_;
  Tensor columns_;  // `ids_`, counted from the shard's first
};

}  // namespace rollmesh::model
