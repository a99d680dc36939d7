#include "model/modules/per_layer_embedding.h"

#include <ATen/ops/cat.h>

#include <cmath>
#include <numbers>

#include "model/modules/copies.h"

namespace rollmesh::model {
namespace {

constexpr double per_layer_sum_scale = 1 / std::numbers::sqrt2;

double inverse_root_of_width(const Tensor& rows) { return 1 / std::sqrt(real(rows.size(1))); }

}  // namespace

PerLayerEmbedding::PerLayerEmbedding(const schema::PerLayerInputSpec& spec,
                                     const ModuleContext& context)
    : kernels_(context.kernels),
      tp_group_(context.tp_group),
      width_(spec.width()),
      table_(spec.table, spec.rows_dim(), context),
      table_scale_(table_.round(std::sqrt(real(width_)))),
      projection_(context.find_weight_and_bias(spec.projection)),
      norm_(spec.norm, context, /*feeds_matmul=*/false) {
  // Every rank would compute the whole gradient of these weights, and the ranks' gradients are
  // summed, so only rank 0 adds to them.
  if (context.tp.index > 0) {
    projection_.weight.grad = Tensor();
    norm_.freeze();
  }
}

Tensor PerLayerEmbedding::project(const Tensor& embedded) const {
  return kernels_.linear(embedded, projection_, {})
      .to(at::kFloat)
      .mul_(inverse_root_of_width(embedded))
      .view({-1, width_});
}

Tensor PerLayerEmbedding::forward(const Tensor& ids, const Tensor& embedded) const {
  const Tensor inputs = norm_.forward(project(embedded)).view({ids.size(0), -1});
  inputs.add_(tp_group_.all_reduce(table_.look_up(ids).mul_(table_scale_)));
  return at::cat({embedded, inputs.mul_(per_layer_sum_scale)}, 1);
}

Tensor PerLayerEmbedding::backward(const Tensor& dy, const Tensor& ids,
                                   const Tensor& embedded) const {
  const int64_t hidden = embedded.size(1);
  const auto scale = [&](const Tensor& rows, double factor) {
    return copy_as_float32(kernels_, rows).mul_(factor);
  };
  const Tensor grad = tp_group_.all_reduce(scale(dy.slice(1, hidden), per_layer_sum_scale));
  table_.add_grads(ids, scale(grad, table_scale_));
  const Tensor projected_grad = norm_.backward(grad.view({-1, width_}), project(embedded))
                                    .view(grad.sizes())
                                    .mul_(inverse_root_of_width(embedded));
  return kernels_.linear_backward(projected_grad, embedded, projection_) + dy.slice(1, 0, hidden);
}

}  // namespace rollmesh::model
