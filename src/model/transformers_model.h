#pragma once

#include "model/model.h"

namespace rollmesh::model {

// The implementation of `Model` for `model_impl: transformers`. A transformers module computes
// everything from the token ids to the head's input, on views of this model's weights.
//
// The model is never split, so the residual stream that `embed` returns is only a placeholder.
class TransformersModel final : public Model {
 public:
  TransformersModel(const schema::ModelSpec& spec, std::shared_ptr<const kernels::Kernels> kernels,
                    StorageOptions storage, ParallelContext parallel,
                    std::shared_ptr<const Model> base, const OpenModule& open_module);

  [[nodiscard]] Tensor embed(const ForwardContext& context) const override { return context.ids; }
  void embed_backward(const ForwardContext& /*context*/, const Tensor& /*grad*/) const override {}
  [[nodiscard]] Tensor forward(const ForwardContext& context, Tensor residual, const KvCache& cache,
                               const ActivationCache* activations) const override;
  [[nodiscard]] CachedForward bind_cache(const KvCache& cache, const ActivationCache* activations,
                                         std::span<const Adapter* const> adapters) const override;
  void forward_for_backward(std::span<Tape> tapes, bool recompute) const override;
  void backward(std::span<Tape> tapes, const AfterLayer& after_layer) const override;

 private:
  TransformersModule module_;
};

}  // namespace rollmesh::model
