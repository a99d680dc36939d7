#pragma once

#include "model/modules/module_context.h"

namespace rollmesh::model {

// Computes a `schema::RouterSpec`. Every tp rank gets the same routes.
class Router {
 public:
  Router(const schema::RouterSpec& spec, int64_t top_k, const ModuleContext& context);

  [[nodiscard]] const kernels::RouterOptions& options() const { return layer_.options; }
  // Returns float32 logits, [tokens, experts].
  [[nodiscard]] Tensor logits(const Tensor& x) const;
  [[nodiscard]] kernels::Routes route(const Tensor& logits) const {
    return kernels_.route(logits, layer_);
  }
  // Takes the gradient of the routes' weights, adds to the router's gradients, and returns the
  // gradient of `x`. If `logit_grad` is defined, it is a further gradient of the logits.
  [[nodiscard]] Tensor backward(const Tensor& dy, const Tensor& x, const Tensor& logits,
                                const kernels::Routes& routes, const Tensor& logit_grad = {}) const;

 private:
  [[nodiscard]] bool has_norm() const { return norm_.params.weight.value.defined(); }
  [[nodiscard]] Tensor normalize(const Tensor& x) const;

  const kernels::Kernels& kernels_;
  kernels::NormLayer norm_;
  kernels::WeightAndBias linear_;
  kernels::RouterLayer layer_;
};

}  // namespace rollmesh::model
