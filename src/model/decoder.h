#pragma once

#include <memory>
#include <vector>

#include "model/activation_cache.h"
#include "model/trainable_tokens.h"

namespace rollmesh::model {

// Keys and values, for each layer.
using KvCache = std::vector<kernels::KeyValues>;

// Lets passes read the keys of an earlier one, whose backward pass must then come after theirs.
// Each vector has an entry per layer, or none for a pass that stands alone.
struct PromptCache {
  KvCache cache;
  std::vector<KeyValueGrads> grads;
};

// What a forward pass leaves for its backward pass.
struct Tape {
  ForwardContext context;
  PromptCache prompt_cache;
  Tensor residual;  // the residual stream on the way forward, and its gradient on the way back
  std::vector<Layer::Saved> layers;
  std::unique_ptr<const ActivationCache::Lookup>
      cached;  // null if a sampler knows none of its tokens
};

// Told of each layer, from the last, once a backward pass has added its matrices' gradients.
using AfterLayer = std::function<void(int64_t layer)>;

// The one model definition, for sampling, scoring and training, or one worker's shard of it. It
// carries the residual stream, [tokens, hidden], through its layers. `LmHead` takes it from there.
// All the workers of a stage make the same calls, and hold the same stream.
class Decoder {
 public:
  // With LoRA, `base` is the same shard of the model without it. Many may share one.
  Decoder(const schema::ModelSpec& model, std::shared_ptr<const kernels::Kernels> kernels,
          StorageOptions storage, ParallelContext team = {},
          std::shared_ptr<const Decoder> base = {});
  Decoder(const Decoder&) = delete;
  Decoder& operator=(const Decoder&) = delete;

  // The whole one.
  [[nodiscard]] const schema::ModelSpec& spec() const { return model_; }
  [[nodiscard]] const schema::Shard& shard() const { return shard_; }
  [[nodiscard]] const ParallelContext& parallel() const { return team_; }
  [[nodiscard]] const kernels::Kernels& kernels() const { return *kernels_; }
  // Its own, which train and move.
  [[nodiscard]] const Weights& weights() const { return weights_; }
  Weights& weights() { return weights_; }
  // Those again, unless it has a base.
  [[nodiscard]] const Weights& base() const { return base_ ? base_->weights_ : weights_; }

  // For a pass of its base.
  [[nodiscard]] Adapted adapt(Range rows) const { return {rows, &layers_, &embedding_tokens_}; }
  [[nodiscard]] const TrainableTokens& head_tokens() const { return head_tokens_; }

  [[nodiscard]] KvCache make_kv_cache(int64_t slots) const;
  [[nodiscard]] ActivationCache make_activation_cache(int64_t tokens) const {
    return {part_, shard_.has_head, *kernels_, tokens};
  }
  [[nodiscard]] PromptCache make_prompt_cache(int64_t slots) const;
  // Throws if the weights are not whole.
  [[nodiscard]] ForwardContext make_context(const PackedBatch& packed) const;

  // For a shard that has the embedding.
  [[nodiscard]] Tensor embed(const ForwardContext& pass) const;
  void embed_backward(const ForwardContext& pass, const Tensor& grad) const;

  // With no cache, the pass holds whole sequences, and a token's slot is its row.
  // A memo must have been told of the pass, and gets its activations.
  [[nodiscard]] Tensor forward(const ForwardContext& pass, Tensor stream, const KvCache& cache = {},
                               const ActivationCache* memo = nullptr) const;
  // `forward` into one cache, for which the device may record passes that look alike and play them
  // again. It holds while the cache and the weights stay where they are.
  using Forward = std::function<Tensor(const ForwardContext& pass, Tensor stream)>;
  [[nodiscard]] Forward make_forward(const KvCache& cache, const ActivationCache* memo) const;

  // Each takes the tapes through a layer, in order, before the next layer. So replicas that shard
  // their weights or gradients keep in step however many tapes they have, even none.
  // With `recompute`, a layer keeps its input alone. A tape with a `recall` needs whole weights.
  void forward_for_backward(std::span<Tape> tapes, bool recompute) const;
  // Adds to the weights' gradients.
  void backward(std::span<Tape> tapes, const AfterLayer& after_layer) const;

 private:
  void fetch(int64_t layer, int64_t next) const;
  [[nodiscard]] kernels::KeyValues make_key_values(int64_t slots) const;
  [[nodiscard]] Tensor run_layer(int64_t index, const Tensor& x, const ForwardContext& pass,
                                 const KvCache& cache, Layer::Saved& saved) const;
  void place(int64_t index, const Tape& tape, Layer::Saved& saved) const;
  void recall(Tape& tape) const;
  // The rows of the tokens whose ids are in the shard, and those ids, counted from its first.
  [[nodiscard]] std::pair<Tensor, Tensor> find_own_ids(const ForwardContext& pass) const;

  schema::ModelSpec model_;
  ParallelContext team_;
  schema::Shard shard_;
  schema::ModelSpec part_;
  std::shared_ptr<const kernels::Kernels> kernels_;
  std::shared_ptr<const Decoder> base_;
  Weights weights_;
  kernels::Parameter embedding_;
  kernels::Parameter positions_;
  TrainableTokens embedding_tokens_;
  TrainableTokens head_tokens_;
  std::vector<Layer> layers_;
};

}  // namespace rollmesh::model
