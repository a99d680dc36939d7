#pragma once

#include "model/forward_context.h"
#include "model/modules/token_table.h"
#include "model/modules/trainable_tokens.h"

namespace rollmesh::model {

// The token embedding, divided over tp by vocabulary, and any learned position embedding.
class Embedding {
 public:
  Embedding(const schema::ModelSpec& spec, const ModuleContext& context);

  // Returns the residual stream, [tokens, hidden], all-reduced over tp. Image tokens get their
  // features in place of an embedding.
  [[nodiscard]] Tensor forward(const ForwardContext& context) const;
  void backward(const ForwardContext& context, const Tensor& residual_grad) const;

 private:
  const kernels::Kernels& kernels_;
  const comm::ProcessGroup& tp_group_;
  TokenTable tokens_;
  kernels::Parameter positions_;
  TrainableTokens trainable_tokens_;
  float scale_;
  int64_t padding_token_;
};

}  // namespace rollmesh::model
