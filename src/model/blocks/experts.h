#pragma once

#include "model/blocks/block.h"
#include "model/modules/expert_exchange.h"
#include "model/modules/shared_expert.h"

namespace rollmesh::model {

// Computes a `schema::ExpertsSpec`: it routes the tokens, runs them through their experts, combines
// the outputs in the order of each token's slots, and adds the shared expert. A token's routes
// depend on that token alone, so on batch-invariant kernels the sampler and the trainer always
// choose the same experts.
class Experts final : public Block {
 public:
  Experts(const schema::BlockKind& spec, const ModuleContext& context);

  [[nodiscard]] Tensor forward(const Tensor& x, const Tensor& skip, const ForwardContext& context,
                               BlockActivations& activations) const override;
  [[nodiscard]] Tensor backward(const Tensor& dy, const Tensor& x, const ForwardContext& context,
                                const BlockActivations& activations,
                                const BlockState& state_grads) const override;
  void join_forward(const ForwardContext& context) const override {
    if (exchange_) std::ignore = exchange_->forward({}, {}, context);
  }
  void join_backward() const override {
    if (exchange_) std::ignore = exchange_->backward({}, {}, {});
  }

 private:
  // Returns the terms of `ExpertBank::contract`, and without ep stores the activation `expanded`.
  [[nodiscard]] std::vector<Tensor> run_routed(const Tensor& x, const kernels::Routes& routes,
                                               const ForwardContext& context,
                                               Tensor& expanded) const;
  [[nodiscard]] ExpertBank::Grads routed_backward(const Tensor& dy, const Tensor& x,
                                                  const kernels::Routes& routes,
                                                  const Tensor& expanded) const;
  void count(const kernels::Routes& routes, ExpertLoad* load) const;
  // Where the shared expert's activations start.
  [[nodiscard]] std::size_t shared_first() const {
    return schema::ExpertsSpec::routed_output + (norms_.has_output() ? 1 : 0);
  }

  const schema::ExpertsSpec& spec_;
  const comm::ProcessGroup& tp_group_;
  bool is_first_rank_;
  std::size_t activation_count_;
  Router router_;
  BranchNorms norms_;
  ExpertBank bank_;
  std::optional<ExpertExchange> exchange_;  // only under ep
  std::optional<SharedExpert> shared_;
};

}  // namespace rollmesh::model
