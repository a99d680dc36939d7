#pragma once

#include "model/modules/norm.h"

namespace rollmesh::model {

// A norm over a dimension that tensor parallelism divides, such as all of attention's query heads.
//
// The ranks put each row together and normalise it whole, so the result has the same bits at every
// tp. They all hold the whole weight, and must call each function together.
class SplitNorm {
 public:
  SplitNorm(const schema::NormSpec& spec, schema::SplitDim dim, const ModuleContext& context);

  // `x` and the result are this rank's columns.
  [[nodiscard]] Tensor forward(const Tensor& x) const;
  // Where several ranks hold the same columns, both `dy` and the result are partial gradients.
  [[nodiscard]] Tensor backward(const Tensor& dy, const Tensor& x) const;

 private:
  // Returns whole rows that have `own` in this rank's columns, and zeros elsewhere.
  [[nodiscard]] Tensor pad(const Tensor& own) const;
  [[nodiscard]] Tensor gather(const Tensor& own) const;

  const kernels::Kernels& kernels_;
  const comm::ProcessGroup& tp_group_;
  Norm norm_;
  int64_t width_;
  Range columns_;
  bool is_copy_;  // a lower rank holds the same columns
};

}  // namespace rollmesh::model
