#include "model/modules/embedding.h"

#include "model/modules/adapter.h"
#include "model/modules/slices.h"

namespace rollmesh::model {

Embedding::Embedding(const schema::ModelSpec& spec, const ModuleContext& context)
    : kernels_(context.kernels),
      tp_group_(context.tp_group),
      tokens_(spec.architecture->embedding, spec.vocabulary_dim(), context),
      trainable_tokens_(spec, spec.architecture->embedding, context),
      scale_(static_cast<float>(spec.architecture->embedding_scale)),
      padding_token_(spec.padding_token) {
  if (const std::optional<std::string>& module = spec.architecture->position_embedding)
    positions_ = context.find_param(*module, schema::ParamKind::weight);
  if (spec.architecture->rounds_embedding_scale) scale_ = tokens_.round(scale_);
}

Tensor Embedding::forward(const ForwardContext& context) const {
  Tensor x = tokens_.look_up(context.ids);
  trainable_tokens_.embed(context.ids, x);
  for (const auto& [rows, adapter] : context.adapted)
    adapter->embedding_tokens().embed(rows_of(context.ids, rows), rows_of(x, rows));
  if (scale_ != 1) x.mul_(scale_);
  if (positions_.value.defined())
    x.add_(positions_.value.index_select(0, context.positions).to(at::kFloat));
  x = tp_group_.all_reduce(std::move(x));
  context.images.replace_embeddings(x);
  return x;
}

void Embedding::backward(const ForwardContext& context, const Tensor& residual_grad) const {
  const Tensor grad = context.images.without_image_rows(residual_grad);
  if (positions_.grad.defined()) kernels_.add_rows(positions_.grad, context.positions, grad);
  const Tensor scaled = scale_ == 1 ? grad : grad * scale_;
  trainable_tokens_.embed_backward(context.ids, scaled);
  tokens_.add_grads(context.ids,
                    padding_token_ < 0
                        ? scaled
                        : scaled.masked_fill(context.ids.eq(padding_token_).unsqueeze(1), 0));
}

}  // namespace rollmesh::model
