#pragma once

#include "model/modules/norm.h"
#include "model/modules/token_table.h"

namespace rollmesh::model {

// Computes a `schema::PerLayerInputSpec`: the inputs of all layers, from the tokens' ids and their
// embedding.
class PerLayerEmbedding {
 public:
  PerLayerEmbedding(const schema::PerLayerInputSpec& spec, const ModuleContext& context);

  // Returns [tokens, hidden + layers * width]: `embedded`, followed by each layer's input.
  [[nodiscard]] Tensor forward(const Tensor& ids, const Tensor& embedded) const;
  // Returns the gradient of `embedded`. In `dy`, the layers' part is this rank's partial gradient.
  [[nodiscard]] Tensor backward(const Tensor& dy, const Tensor& ids, const Tensor& embedded) const;

 private:
  // Returns the input of the norm, with a row for each token and layer.
  [[nodiscard]] Tensor project(const Tensor& embedded) const;

  const kernels::Kernels& kernels_;
  const comm::ProcessGroup& tp_group_;
  int64_t width_;
  TokenTable table_;
  float table_scale_;
  kernels::WeightAndBias projection_;
  Norm norm_;
};

}  // namespace rollmesh::model
