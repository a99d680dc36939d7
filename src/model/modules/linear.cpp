#include "model/modules/linear.h"

#include "model/modules/adapter.h"
#include "model/modules/block_padding.h"
#include "model/modules/slices.h"

namespace rollmesh::model {

Linear::Linear(const schema::LinearSpec& spec, const ModuleContext& context)
    : kernels_(context.kernels),
      tp_group_(context.tp_group),
      is_first_rank_(context.tp.index == 0),
      module_(spec.module()),
      params_(context.find_weight_and_bias(module_)),
      lora_(spec, context) {
  const auto* split = std::get_if<schema::SplitInputs>(&spec.split());
  inputs_ = split != nullptr ? split->dim.values(context.tp) : Range{0, spec.shape({}).inputs};
  if (split == nullptr) return;
  reduction_chunks_ = split->dim.reduction_chunks(context.tp, context.matched_tp_sizes);
  for (int64_t rank = 0; rank < context.tp.size; ++rank) {
    chunk_counts_.push_back(
        std::ssize(split->dim.reduction_chunks({rank, context.tp.size}, context.matched_tp_sizes)));
  }
}

Tensor Linear::multiply(const Tensor& x, const ForwardContext& context, const Tensor& skip) const {
  Tensor y = multiply_chunk(x, {0, inputs_.size}, context, skip);
  kernels::AdapterBatch served = {.device_rows = context.adapted_rows};
  for (const auto& [rows, adapter] : context.adapted) {
    served.adapters.push_back(adapter->lora(module_).factors());
    served.rows.push_back(rows);
  }
  kernels_.add_adapters(x, y, served);
  return y;
}

// Returns the product of one chunk of this rank's input columns. Only the first chunk adds the
// bias, `skip` and the product of any adapters with dropout.
Tensor Linear::multiply_chunk(const Tensor& x, Range chunk, const ForwardContext& context,
                              const Tensor& skip) const {
  const bool is_first = chunk.first == 0;
  const bool has_dropout = lora_.has_dropout(context);
  // A row-parallel layer's result goes into the residual stream, which is float32.
  kernels::LinearExtras extras = {is_first ? skip : Tensor(),
                                  has_dropout ? kernels::LowRank() : lora_.factors(),
                                  /*may_round=*/reduction_chunks_.empty()};
  kernels::WeightAndBias params = {params_.weight, is_first ? params_.bias : kernels::Parameter()};
  Tensor input = x;
  if (chunk.size != params.weight.inputs()) {
    const BlockPadding padding(params.weight, inputs_, chunk);
    params.weight = params.weight.narrow_inputs(padding.columns());
    input = padding.pad(columns_of(x, chunk));
    if (extras.lora.rank() > 0) extras.lora.a = padding.pad(columns_of(extras.lora.a, chunk));
  }
  const Tensor y = kernels_.fused_linear(input, params, extras);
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
  // The first rank's terms come first in that order, so it may add them up as it multiplies.
  if (is_first_rank_ && lora_.factors().rank() == 0) {
    if (Tensor sum = kernels_.chunked_linear(x, params_, skip, reduction_chunks_); sum.defined()) {
      std::vector<int64_t> counts = chunk_counts_;
      counts.front() = 1;
      return tp_group_.all_reduce({std::move(sum)}, std::move(counts));
    }
  }
  std::vector<Tensor> terms;
  for (const Range chunk : reduction_chunks_)
    terms.push_back(multiply_chunk(x, chunk, context, own_skip).to(at::kFloat));
  return tp_group_.all_reduce(std::move(terms), chunk_counts_);
}

Tensor Linear::backward(const Tensor& dy, const Tensor& x, const ForwardContext& context) const {
  const BlockPadding padding(params_.weight, inputs_, {0, inputs_.size});
  Tensor dx = padding.strip(kernels_.linear_backward(dy, padding.pad(x), params_));
  lora_.add_backward(dy, x, context, dx);
  return dx;
}

}  // namespace rollmesh::model
