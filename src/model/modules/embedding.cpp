#include "model/modules/embedding.h"

#include "model/modules/adapter.h"
#include "model/modules/slices.h"

namespace rollmesh::model {
namespace {

Tensor look_up(const kernels::Parameter& table, const Tensor& ids) {
  return table.value.index_select(0, ids).to(at::kFloat);
}

}  // namespace

Embedding::Embedding(const schema::ModelSpec& spec, const ModuleContext& context)
    : kernels_(context.kernels),
      tp_group_(context.tp_group),
      vocabulary_(spec.vocabulary_dim().values(context.tp)),
      tokens_(context.find_param(spec.architecture->embedding, schema::ParamKind::weight)),
      trainable_tokens_(spec, spec.architecture->embedding, context),
      scale_(static_cast<float>(spec.architecture->embedding_scale)) {
  if (const std::optional<std::string>& module = spec.architecture->position_embedding)
    positions_ = context.find_param(*module, schema::ParamKind::weight);
  if (spec.architecture->rounds_embedding_scale && tokens_.value.defined() &&
      tokens_.value.scalar_type() == at::kBFloat16)
    scale_ = at::BFloat16(scale_);
}

std::pair<Tensor, Tensor> Embedding::find_rows(const Tensor& ids) const {
  const Tensor local = ids - vocabulary_.first;
  // The remainder spreads the other ranks' tokens over the table. Clamping would put them all in
  // two rows, whose gradients are added one token at a time.
  const Tensor rows = local.remainder(vocabulary_.size);
  return {rows, rows.ne(local).unsqueeze(1)};
}

Tensor Embedding::forward(const ForwardContext& context) const {
  Tensor x;
  if (tp_group_.size() > 1) {
    const auto [rows, is_foreign] = find_rows(context.ids);
    x = look_up(tokens_, rows).masked_fill_(is_foreign, 0);
  } else {
    x = look_up(tokens_, context.ids);
  }
  trainable_tokens_.embed(context.ids, x);
  for (const auto& [rows, adapter] : context.adapted)
    adapter->embedding_tokens().embed(rows_of(context.ids, rows), rows_of(x, rows));
  if (scale_ != 1) x.mul_(scale_);
  if (positions_.value.defined()) x.add_(look_up(positions_, context.positions));
  x = tp_group_.all_reduce(std::move(x));
  context.images.replace_embeddings(x);
  return x;
}

void Embedding::backward(const ForwardContext& context, const Tensor& residual_grad) const {
  const Tensor grad = context.images.without_image_rows(residual_grad);
  if (positions_.grad.defined()) kernels_.add_rows(positions_.grad, context.positions, grad);
  const Tensor scaled = scale_ == 1 ? grad : grad * scale_;
  trainable_tokens_.embed_backward(context.ids, scaled);
  if (!tokens_.grad.defined()) return;
  if (tp_group_.size() > 1) {
    const auto [rows, is_foreign] = find_rows(context.ids);
    kernels_.add_rows(tokens_.grad, rows, scaled.masked_fill(is_foreign, 0));
  } else {
    kernels_.add_rows(tokens_.grad, context.ids, scaled);
  }
}

}  // namespace rollmesh::model
