#include "model/transformers_model.h"

#include <algorithm>
#include <tuple>
#include <utility>

#include "base/error.h"

namespace rollmesh::model {
namespace {

// Leaves out the blocks that have no state.
KvCache list_held_states(KvCache cache) {
  std::erase_if(cache, [](const BlockState& state) { return state.empty(); });
  return cache;
}

ModuleInput make_module_input(const ForwardContext& context, const KvCache& cache,
                              const KvCache& grads = {}) {
  ModuleInput input = {.ids = context.ids,
                       .positions = context.positions,
                       .slots = context.slots,
                       .segments = context.attention.segments,
                       .cache = list_held_states(cache),
                       .cache_grads = list_held_states(grads),
                       .adapted = {},
                       .dropout_keys = context.dropout_keys};
  for (const AdaptedRows& each : context.adapted)
    input.adapted.emplace_back(each.rows, &each.adapter->module_context());
  return input;
}

}  // namespace

TransformersModel::TransformersModel(const schema::ModelSpec& spec,
                                     std::shared_ptr<const kernels::Kernels> kernels,
                                     StorageOptions storage, ParallelContext parallel,
                                     std::shared_ptr<const Model> base,
                                     const OpenModule& open_module)
    : Model(spec, std::move(kernels), storage, std::move(parallel), std::move(base)) {
  if (!open_module) throw InputError("this model needs transformers. Run it from Python.");
  if (shard().tp.size > 1 || this->parallel().pp() > 1 || storage.shard_gradients ||
      storage.shard_weights) {
    throw std::invalid_argument("a model that transformers computes must be whole on each worker");
  }
  const auto& described = spec.architecture->transformers;
  if (!described) throw std::invalid_argument("the model is a native one");
  module_ = open_module(described->description, &module_context());
}

Tensor TransformersModel::forward(const ForwardContext& context, Tensor /*residual*/,
                                  const KvCache& cache,
                                  const ActivationCache* /*activations*/) const {
  return module_.open_forward(/*has_cache=*/false)(make_module_input(context, cache));
}

Model::CachedForward TransformersModel::bind_cache(
    const KvCache& cache, const ActivationCache* activations,
    std::span<const Adapter* const> /*adapters*/) const {
  if (activations != nullptr) throw std::logic_error("transformers' activations cannot be reused");
  return [&cache, run = module_.open_forward(/*has_cache=*/true)](const ForwardContext& context,
                                                                  const Tensor& /*residual*/) {
    return run(make_module_input(context, cache));
  };
}

void TransformersModel::forward_for_backward(std::span<Tape> tapes, bool recompute) const {
  for (Tape& tape : tapes) {
    const PromptCache& shared = tape.prompt_cache;
    std::tie(tape.residual, tape.module_backward) =
        module_.record(make_module_input(tape.context, shared.state, shared.grads), recompute);
  }
}

void TransformersModel::backward(std::span<Tape> tapes, const AfterLayer& after_layer) const {
  for (Tape& tape : tapes) std::exchange(tape.module_backward, nullptr)(tape.residual);
  if (!after_layer) return;
  for (int64_t layer = shard().layers.size - 1; layer >= 0; --layer) after_layer(layer);
}

}  // namespace rollmesh::model
