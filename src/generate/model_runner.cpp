#include "generate/model_runner.h"

#include <utility>

namespace rollmesh::generate {

using model::Tensor;

ModelRunner::ModelRunner(const model::Model& model, const schema::CallOptions& options,
                         model::ActivationCache* activations, ServingHooks* hooks,
                         std::span<const model::Adapter* const> adapters)
    : model_(model),
      activations_(activations),
      hooks_(hooks),
      adapters_(adapters),
      cache_(model.make_kv_cache(options.cache_tokens, options.state_slots)),
      forward_(model.bind_cache(cache_, activations, adapters)) {}

model::ForwardContext ModelRunner::make_context(const SchedulerOutput& scheduled,
                                                const Tensor& sampled_ids) const {
  model::ForwardContext context = model_.make_context(scheduled.packed);
  for (const auto& [rows, adapter] : scheduled.adapted)
    context.adapted.push_back({rows, adapters_[adapter - 1]});
  context.exchange_rows = scheduled.experts.exchange_rows;
  context.adapters = adapters_;
  if (!sampled_ids.defined()) return context;

  std::vector<int64_t> indices;
  for (const auto& token : scheduled.pending) indices.push_back(token.row);
  for (const auto& token : scheduled.pending) indices.push_back(token.source);
  const Tensor rows_and_sources = model_.kernels().upload(indices).view({2, -1});
  context.ids.index_copy_(0, rows_and_sources[0], sampled_ids.index_select(0, rows_and_sources[1]));
  return context;
}

Tensor ModelRunner::make_first_input(const SchedulerOutput& scheduled,
                                     const Tensor& sampled_ids) const {
  const bool embeds_here = model_.shard().has_embedding && model_.parallel().pp() > 1;
  if (!embeds_here || scheduled.packed.ids.empty()) return sampled_ids;
  return model_.embed(make_context(scheduled, sampled_ids));
}

void ModelRunner::update_activation_cache(const SchedulerOutput& scheduled) {
  if (std::optional<UnkeyedBatch> previous = std::exchange(unkeyed_, std::nullopt)) {
    for (const auto& [row, source] : previous->pending)
      previous->packed.ids[row] = scheduled.resolved_ids.at(source);
    activations_->add_keys(previous->packed, previous->cache_rows);
  }
  const Range rows = activations_->reserve(std::ssize(scheduled.packed.ids));
  if (scheduled.pending.empty()) {
    activations_->add_keys(scheduled.packed, rows);
  } else {
    unkeyed_ = {scheduled.packed, scheduled.pending, rows};
  }
}

Tensor ModelRunner::execute(const SchedulerOutput& scheduled, const Tensor& input) {
  for (const SchedulerOutput::KvTransfer& transfer : scheduled.imports)
    hooks_->import_kv(transfer, cache_);
  if (activations_ != nullptr) update_activation_cache(scheduled);
  if (scheduled.packed.ids.empty()) {
    model::ForwardContext context;
    context.exchange_rows = scheduled.experts.exchange_rows;
    context.adapters = adapters_;
    if (scheduled.experts.runs != 0) model_.join_forward(context);
    return {};
  }

  const Tensor on_device = input.defined() ? input.to(model_.kernels().device()) : input;
  const bool embeds = model_.shard().has_embedding && model_.parallel().stage == 0;
  const model::ForwardContext context = make_context(scheduled, embeds ? on_device : Tensor());
  Tensor residual = forward_(context, embeds ? model_.embed(context) : on_device);
  for (const SchedulerOutput::KvTransfer& transfer : scheduled.exports)
    hooks_->export_kv(transfer, cache_);
  // This barrier keeps any tp rank from announcing the exported KV cache before all ranks have
  // stored their parts.
  if (!scheduled.exports.empty()) std::ignore = model_.parallel().tp.all_gather_json({});
  return residual;
}

}  // namespace rollmesh::generate
