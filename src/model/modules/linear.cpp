#include "model/modules/linear.h"

#include "model/modules/adapter.h"
#include "model/modules/slices.h"

namespace rollmesh::model {

Linear::Linear(const schema::LinearSpec& spec, const ModuleContext& context)
    : kernels_(context.kernels),
      tp_group_(context.tp_group),
      is_first_rank_(context.tp.index == 0),
      module_(spec.module()),
      params_(context.find_weight_and_bias(module_)),
      lora_(spec, context) {
  if (const auto* split = std::get_if<schema::SplitInputs>(&spec.split())) {
    reduction_chunks_ = split->dim.reduction_chunks(context.tp, context.matched_tp_sizes);
    for (int64_t rank = 0; rank < context.tp.size; ++rank) {
      chunk_counts_.push_back(std::ssize(
          split->dim.reduction_chunks({rank, context.tp.size}, context.matched_tp_sizes)));
    }
  }
}

Tensor Linear::multiply(const Tensor& x, const ForwardContext& context, const Tensor& skip) const {
  // A row-parallel layer's result goes into the residual stream, which is float32.
  const bool may_round = reduction_chunks_.empty();
  if (lora_.has_dropout(context))
    return kernels_.fused_linear(x, params_, {skip, {}, may_round}).add_(lora_.forward(x, context));
  Tensor y = kernels_.fused_linear(x, params_, {skip, lora_.factors(), may_round});
  kernels::AdapterBatch served = {.device_rows = context.adapted_rows};
  for (const auto& [rows, adapter] : context.adapted) {
    served.adapters.push_back(adapter->lora(module_).factors());
    served.rows.push_back(rows);
  }
  kernels_.add_adapters(x, y, served);
  return y;
}

// Returns the partial product of one chunk of a row-parallel layer's input columns. Only the rank's
// first chunk adds the bias, `skip` and the product of any adapters with dropout.
Tensor Linear::multiply_chunk(const Tensor& x, Range chunk, const ForwardContext& context,
                              const Tensor& skip) const {
  const bool is_first = chunk.first == 0;
  const kernels::WeightAndBias params = {{columns_of(params_.weight.value, chunk)},
                                         is_first ? params_.bias : kernels::Parameter()};
  const bool has_dropout = lora_.has_dropout(context);
  const Tensor y = kernels_.fused_linear(
      columns_of(x, chunk), params,
      {is_first ? skip : Tensor(), has_dropout ? kernels::LowRank() : lora_.factors(chunk)});
  return has_dropout && is_first ? y.add_(lora_.forward(x, context)) : y;
}

Tensor Linear::forward(const Tensor& x, const ForwardContext& context, const Tensor& skip) const {
  // A column-parallel layer needs no collective.
  if (reduction_chunks_.empty()) return multiply(x, context, skip);
  // A row-parallel layer all-reduces the ranks' partial products, so only one rank may add `skip`.
  const Tensor own_skip = is_first_rank_ ? skip : Tensor();
  if (reduction_chunks_.size() == 1)
    return tp_group_.all_reduce({multiply(x, context, own_skip).to(at::kFloat)}, chunk_counts_);
  // Floating-point addition is not associative, so model calls with different tp would round this
  // sum differently. Each therefore cuts its inputs at the rank boundaries of all
  // `matched_tp_sizes`, and adds the chunks' products in order. On batch-invariant kernels, the
  // sampler and the trainer then get the same bits.
  TORCH_CHECK(context.adapted.empty(),
              "per-request adapters cannot be combined with matched_tp_sizes");
  std::vector<Tensor> terms;
  for (const Range chunk : reduction_chunks_)
    terms.push_back(multiply_chunk(x, chunk, context, own_skip).to(at::kFloat));
  return tp_group_.all_reduce(std::move(terms), chunk_counts_);
}

Tensor Linear::backward(const Tensor& dy, const Tensor& x, const ForwardContext& context) const {
  Tensor dx = kernels_.linear_backward(dy, x, params_);
  lora_.add_backward(dy, x, context, dx);
  return dx;
}

}  // namespace rollmesh::model
