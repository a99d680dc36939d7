#pragma once

#include "model/modules/module_context.h"

namespace rollmesh::model {

// PEFT's trainable tokens: rows of a LoRA adapter that replace some rows of the base model's
// embedding or head, within this rank's part of the vocabulary. The base's matrix is only read, so
// the reference and other adapters can share it. If the rank has no such rows, the base's results
// stay as they are.
class TrainableTokens {
 public:
  // `module` is the embedding or the head.
  TrainableTokens(const schema::ModelSpec& spec, const std::string& module,
                  const ModuleContext& context);

  // Overwrites each row of `x` whose entry of `ids` is one of these tokens.
  void embed(const Tensor& ids, const Tensor& x) const;
  void embed_backward(const Tensor& ids, const Tensor& grad) const;

  // Overwrites these tokens' columns of `logits`, which cover this rank's part of the vocabulary.
  void project(const Tensor& x, const Tensor& logits) const;
  // Returns the gradient of `x` through the base's `matrix` and these rows. It overwrites `grad`.
  [[nodiscard]] Tensor project_backward(const Tensor& grad, const Tensor& x,
                                        const kernels::WeightAndBias& matrix) const;

 private:
  [[nodiscard]] bool is_empty() const { return !rows_.value.defined(); }
  // Returns an index into `rows_` for each of `ids`, and a [tokens, 1] mask of the ids that are
  // among these tokens. The other indices are arbitrary. Neither result has a size that depends on
  // the ids, so the host need not wait for the device.
  [[nodiscard]] std::pair<Tensor, Tensor> find(const Tensor& ids) const;

  const kernels::Kernels& kernels_;
  kernels::Parameter rows_;
  Tensor bias_;  // of the base model's head, if it has one
  Tensor ids_;
  Tensor columns_;  // `ids_`, counted from this rank's first id
};

}  // namespace rollmesh::model
