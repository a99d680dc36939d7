#pragma once

#include "model/modules/norm.h"

namespace rollmesh::model {

// The optional norms around one branch of a block whose branches all read the block's input.
class BranchNorms {
 public:
  BranchNorms(const std::optional<schema::NormSpec>& input,
              const std::optional<schema::NormSpec>& output, const ModuleContext& context)
      : input_(make_optional_norm(input, context)), output_(make_optional_norm(output, context)) {
    // The output norm follows the all-reduce, so only one tp rank may add to its gradient.
    if (output_ && context.tp.index > 0) output_->freeze();
  }

  [[nodiscard]] bool has_output() const { return output_.has_value(); }

  [[nodiscard]] Tensor before(const Tensor& x) const { return input_ ? input_->forward(x) : x; }
  [[nodiscard]] Tensor after(const Tensor& y) const { return output_ ? output_->forward(y) : y; }
  // These two take the same argument as their forward functions, after the gradient.
  [[nodiscard]] Tensor before_backward(const Tensor& dy, const Tensor& x) const {
    return input_ ? input_->backward(dy, x) : dy;
  }
  [[nodiscard]] Tensor after_backward(const Tensor& dy, const Tensor& y) const {
    return output_ ? output_->backward(dy, y) : dy;
  }

 private:
  std::optional<Norm> input_;
  std::optional<Norm> output_;
};

}  // namespace rollmesh::model
