#include "model/modules/trainable_tokens.h"

namespace rollmesh::model {

TrainableTokens::TrainableTokens(const schema::ModelSpec& spec, const std::string& module,
                                 const ModuleContext& context)
    : kernels_(context.kernels), rows_(context.find_param(module, schema::ParamKind::token_rows)) {
  if (is_empty()) return;
  const std::vector<int64_t>& all = spec.trainable_tokens(module);
  const Range vocabulary = spec.vocabulary_dim().values(context.tp);
  const Range held = schema::find_ids(all, vocabulary);
  ids_ = kernels_.upload(std::vector(all.begin() + held.first, all.begin() + held.end()));
  columns_ = ids_ - vocabulary.first;
}

std::pair<Tensor, Tensor> TrainableTokens::find(const Tensor& ids) const {
  const Tensor matches = ids.unsqueeze(1).eq(ids_).nonzero();
  return {matches.select(1, 0), matches.select(1, 1)};
}

void TrainableTokens::embed(const Tensor& ids, const Tensor& x) const {
  if (is_empty()) return;
  const auto [positions, rows] = find(ids);
  x.index_copy_(0, positions, rows_.value.index_select(0, rows).to(at::kFloat));
}

void TrainableTokens::embed_backward(const Tensor& ids, const Tensor& grad) const {
  if (is_empty()) return;
  const auto [positions, rows] = find(ids);
  rows_.grad.index_add_(0, rows, grad.index_select(0, positions).to(at::kFloat));
}

void TrainableTokens::project(const Tensor& x, const Tensor& logits) const {
  if (!is_empty()) logits.index_copy_(1, columns_, kernels_.linear(x, {rows_}, {}));
}

Tensor TrainableTokens::project_backward(const Tensor& grad, const Tensor& x,
                                         const kernels::WeightAndBias& matrix) const {
  if (is_empty()) return kernels_.linear_backward(grad, x, matrix);
  const Tensor own = kernels_.linear_backward(grad.index_select(1, columns_), x, {rows_});
  return kernels_.linear_backward(grad.index_fill_(1, columns_, 0), x, matrix).add_(own);
}

}  // namespace rollmesh::model
