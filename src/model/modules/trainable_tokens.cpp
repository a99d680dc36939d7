#include "model/modules/trainable_tokens.h"

#include <ATen/ops/searchsorted.h>

namespace rollmesh::model {

TrainableTokens::TrainableTokens(const schema::ModelSpec& spec, const std::string& module,
                                 const ModuleContext& context)
    : kernels_(context.kernels), rows_(context.find_param(module, schema::ParamKind::token_rows)) {
  if (is_empty()) return;
  bias_ = context.find_param(module, schema::ParamKind::bias).value;
  const std::vector<int64_t>& all = spec.trainable_tokens(module);
  const Range vocabulary = spec.vocabulary_dim().values(context.tp);
  const Range held = schema::find_ids(all, vocabulary);
  ids_ = kernels_.upload(std::vector(all.begin() + held.first, all.begin() + held.end()));
  columns_ = ids_ - vocabulary.first;
}

std::pair<Tensor, Tensor> TrainableTokens::find(const Tensor& ids) const {
  const Tensor rows = at::searchsorted(ids_, ids).clamp_max_(ids_.size(0) - 1);
  return {rows, ids_.index_select(0, rows).eq(ids).unsqueeze(1)};
}

void TrainableTokens::embed(const Tensor& ids, const Tensor& x) const {
  if (is_empty()) return;
  const auto [rows, is_trainable] = find(ids);
  x.copy_(rows_.value.index_select(0, rows).to(at::kFloat).where(is_trainable, x));
}

void TrainableTokens::embed_backward(const Tensor& ids, const Tensor& grad) const {
  if (is_empty()) return;
  const auto [rows, is_trainable] = find(ids);
  kernels_.add_rows(rows_.grad, rows, grad.to(at::kFloat).where(is_trainable, 0));
}

void TrainableTokens::project(const Tensor& x, const Tensor& logits) const {
  if (is_empty()) return;
  const Tensor bias = bias_.defined() ? bias_.index_select(0, columns_) : Tensor();
  logits.index_copy_(1, columns_, kernels_.linear(x, {rows_, {bias}}, {}));
}

Tensor TrainableTokens::project_backward(const Tensor& grad, const Tensor& x,
                                         const kernels::WeightAndBias& matrix) const {
  if (is_empty()) return kernels_.linear_backward(grad, x, matrix);
  const Tensor own = kernels_.linear_backward(grad.index_select(1, columns_), x, {rows_});
  return kernels_.linear_backward(grad.index_fill_(1, columns_, 0), x, matrix).add_(own);
}

}  // namespace rollmesh::model
