#pragma once

#include <span>

#include "model/modules/branch_norms.h"
#include "model/modules/linear.h"
#include "model/modules/router.h"

namespace rollmesh::model {

// Computes a `schema::SharedExpertSpec` for this rank's part of its features. `saved` is its part
// of the block's activations (see `ExpertsSpec::Activation`).
class SharedExpert {
 public:
  SharedExpert(const schema::SharedExpertSpec& spec, const ModuleContext& context);

  // Returns the output, all-reduced over tp.
  [[nodiscard]] Tensor forward(const Tensor& x, const ForwardContext& context,
                               std::span<Tensor> saved) const;
  // Adds to the weights' gradients, and returns this rank's partial gradient of `x`.
  [[nodiscard]] Tensor backward(const Tensor& dy, const Tensor& x, const ForwardContext& context,
                                std::span<const Tensor> saved) const;

 private:
  enum Activation : std::uint8_t { expanded, gate_logit };

  const kernels::Kernels& kernels_;
  BranchNorms norms_;
  Linear up_;
  Linear down_;
  kernels::ActivationOptions activation_;
  std::optional<Router> gate_;
};

}  // namespace rollmesh::model
