#include "model/blocks/experts.h"

#include "model/modules/balancing_loss.h"

namespace rollmesh::model {

using schema::ExpertsSpec;

Experts::Experts(const schema::BlockKind& spec, const ModuleContext& context)
    : Block(spec, context),
      spec_(std::get<ExpertsSpec>(spec)),
      tp_group_(context.tp_group),
      is_first_rank_(context.tp.index == 0),
      activation_count_(spec_.footprint(context.tp).activations.size()),
      router_(spec_.router, spec_.top_k, context),
      norms_(spec_.input_norm, spec_.output_norm, context),
      bank_(spec_, context) {
  if (context.ep_group != nullptr) exchange_.emplace(spec_, context, bank_);
  if (const auto& shared = spec_.shared) shared_.emplace(*shared, context);
}

std::vector<Tensor> Experts::run_routed(const Tensor& x, const kernels::Routes& routes,
                                        const ForwardContext& context, Tensor& expanded) const {
  if (exchange_) return exchange_->forward(x, routes.choices, context);
  const ServedAdapters served = {context.adapted, context.adapted_rows, spec_.top_k};
  // The rows that pad a CUDA graph's batch must not make it read the weights of more experts.
  if (context.attention.graph_rows > 0)
    routes.choices.masked_fill_(context.slots.lt(0).unsqueeze(1), -1);
  const kernels::ExpertGroups groups = bank_.group(routes.choices);
  const Tensor rows = bank_.expand(x, groups, served);
  expanded = rows.view({x.size(0), -1});
  return bank_.contract(rows, groups, served);
}

ExpertBank::Grads Experts::routed_backward(const Tensor& dy, const Tensor& x,
                                           const kernels::Routes& routes,
                                           const Tensor& expanded) const {
  if (exchange_) return exchange_->backward(dy, x, routes);
  return bank_.backward(dy, x, expanded.view({routes.choices.numel(), -1}),
                        bank_.group(routes.choices), routes.weights);
}

void Experts::count(const kernels::Routes& routes, ExpertLoad* load) const {
  if (load != nullptr && is_first_rank_)
    load->add(spec_.module, kernels().group_by_expert(routes.choices, spec_.experts));
}

Tensor Experts::forward(const Tensor& x, const Tensor& skip, const ForwardContext& context,
                        BlockActivations& activations) const {
  const std::span<Tensor> saved = std::span(activations.tensors).first(activation_count_);
  saved[ExpertsSpec::logits] = router_.logits(x);
  const kernels::Routes routes = router_.route(saved[ExpertsSpec::logits]);
  count(routes, context.forward_load);
  std::vector<Tensor> terms =
      run_routed(norms_.before(x), routes, context, saved[ExpertsSpec::expanded]);
  // Unless a norm comes between, the first term of the sum over tp adds the residual.
  Tensor residual = is_first_rank_ && !norms_.has_output() ? skip : Tensor();
  for (Tensor& term : terms)
    term = kernels().combine(term, routes.weights, std::exchange(residual, {}));
  Tensor y = tp_group_.all_reduce(std::move(terms), bank_.chunk_counts());
  if (norms_.has_output()) {
    saved[ExpertsSpec::routed_output] = y;
    y = norms_.after(y);
    if (skip.defined()) y.add_(skip);
  }
  if (shared_) y.add_(shared_->forward(x, context, saved.subspan(shared_first())));
  return y;
}

Tensor Experts::backward(const Tensor& dy, const Tensor& x, const ForwardContext& context,
                         const BlockActivations& activations,
                         const BlockState& /*state_grads*/) const {
  const std::span<const Tensor> saved = std::span(activations.tensors).first(activation_count_);
  const Tensor& logits = saved[ExpertsSpec::logits];
  const kernels::Routes routes = router_.route(logits);
  count(routes, context.backward_load);
  const Tensor routed_dy =
      norms_.has_output() ? norms_.after_backward(dy, saved[ExpertsSpec::routed_output]) : dy;
  const ExpertBank::Grads grads =
      routed_backward(routed_dy, norms_.before(x), routes, saved[ExpertsSpec::expanded]);
  Tensor dx = norms_.before_backward(grads.x, x);
  // The tp ranks' gradients are summed, so only one of them adds the balancing loss.
  const Tensor balancing_grad =
      context.balancing_loss != nullptr && is_first_rank_
          ? context.balancing_loss->add(spec_.module, logits, router_.options())
          : Tensor();
  dx.add_(router_.backward(grads.weights, x, logits, routes, balancing_grad));
  if (shared_) dx.add_(shared_->backward(dy, x, context, saved.subspan(shared_first())));
  return dx;
}

}  // namespace rollmesh::model
