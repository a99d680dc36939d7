#include "model/modules/split_norm.h"

#include "model/modules/slices.h"

namespace rollmesh::model {

SplitNorm::SplitNorm(const schema::NormSpec& spec, schema::SplitDim dim,
                     const ModuleContext& context)
    : kernels_(context.kernels),
      tp_group_(context.tp_group),
      norm_(spec, context, /*feeds_matmul=*/false),
      width_(dim.size()),
      columns_(dim.values(context.tp)),
      is_copy_(dim.is_copy(context.tp)) {}

Tensor SplitNorm::pad(const Tensor& own) const {
  const Tensor whole = kernels_.empty({own.size(0), width_}, at::kFloat).zero_();
  columns_of(whole, columns_).copy_(own);
  return whole;
}

Tensor SplitNorm::gather(const Tensor& own) const {
  // Adding zeros is exact, and an all-reduce allows the ranks' parts to differ in size.
  const Tensor whole = pad(own);
  return tp_group_.all_reduce(is_copy_ ? whole.zero_() : whole);
}

Tensor SplitNorm::forward(const Tensor& x) const {
  return tp_group_.size() == 1 ? norm_.forward(x) : columns_of(norm_.forward(gather(x)), columns_);
}

Tensor SplitNorm::backward(const Tensor& dy, const Tensor& x) const {
  if (tp_group_.size() == 1) return norm_.backward(dy, x);
  // The norm's backward pass is linear in `dy`, so the ranks' results add up to the gradient.
  const Tensor own = columns_of(tp_group_.all_reduce(norm_.backward(pad(dy), gather(x))), columns_);
  return is_copy_ ? own.zero_() : own;
}

}  // namespace rollmesh::model
