#include "model/heads/scalar_head.h"

namespace rollmesh::model {

ScalarHead::ScalarHead(const Model& model)
    : kernels_(model.kernels()),
      tp_(model.parallel().tp),
      final_norm_(model.spec().architecture->final_norm, model.module_context()),
      projection_(model.module_context().find_weight_and_bias(model.spec().head_module())) {}

std::vector<float> ScalarHead::project(const Tensor& normed) const {
  return kernels::download<float>(kernels_.linear(normed, projection_, {}));
}

std::vector<HeadOutput> ScalarHead::score(const Tensor& hidden, std::span<const ScoredToken> tokens,
                                          const HeadRequest& /*request*/) const {
  if (tokens.empty()) return {};
  const Tensor rows = kernels_.upload(list_field(tokens, &ScoredToken::row));
  std::vector<HeadOutput> outputs;
  for (const float output : project(final_norm_.forward(hidden.index_select(0, rows))))
    outputs.push_back({output});
  return outputs;
}

Tensor ScalarHead::backward(const Tensor& hidden, std::span<const ScoredToken> tokens,
                            const LossGrad& loss_grad, const HeadRequest& /*request*/) const {
  const Tensor hidden_grad = kernels_.empty(hidden.sizes(), at::kFloat).zero_();
  const Range own = split_evenly(std::ssize(tokens), tp_.size(), tp_.rank());
  if (own.size == 0) return tp_.all_reduce(hidden_grad);
  const Tensor rows =
      kernels_.upload(list_field(tokens.subspan(own.first, own.size), &ScoredToken::row));
  const Tensor selected = hidden.index_select(0, rows);
  const Tensor normed = final_norm_.forward(selected);
  std::vector<float> output_grads;
  for (const float output : project(normed))
    output_grads.push_back(loss_grad(own.first + std::ssize(output_grads), {output}).output);
  const Tensor grad =
      kernels_.linear_backward(kernels_.upload(output_grads).unsqueeze(1), normed, projection_);
  kernels_.add_rows(hidden_grad, rows, final_norm_.backward(grad, selected));
  return tp_.all_reduce(hidden_grad);
}

}  // namespace rollmesh::model
