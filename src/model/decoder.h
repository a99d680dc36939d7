#pragma once

#include "model/blocks/residual_block.h"
#include "model/model.h"
#include "model/modules/embedding.h"
#include "model/modules/per_layer_embedding.h"
#include "model/stream_layout.h"

namespace rollmesh::model {

// The engine's implementation of `Model`: an embedding, and then the blocks of each layer in turn.
// It uses blocks only through the `Block` interface.
class Decoder final : public Model {
 public:
  Decoder(const schema::ModelSpec& spec, std::shared_ptr<const kernels::Kernels> kernels,
          StorageOptions storage, ParallelContext parallel, std::shared_ptr<const Model> base);

  [[nodiscard]] Tensor embed(const ForwardContext& context) const override;
  void embed_backward(const ForwardContext& context, const Tensor& grad) const override;
  [[nodiscard]] Tensor forward(const ForwardContext& context, Tensor residual, const KvCache& cache,
                               const ActivationCache* activations) const override;
  [[nodiscard]] CachedForward bind_cache(const KvCache& cache, const ActivationCache* activations,
                                         std::span<const Adapter* const> adapters) const override;
  void join_forward(const ForwardContext& context) const override;
  void forward_for_backward(std::span<Tape> tapes, bool recompute) const override;
  void backward(std::span<Tape> tapes, const AfterLayer& after_layer) const override;

 private:
  using AfterBlock = std::function<void(int64_t block, const BlockActivations&)>;

  [[nodiscard]] Tensor run_blocks(const ForwardContext& context, const Tensor& input,
                                  const KvCache& cache, const AfterBlock& after_block) const;
  // Returns the part of `cache` that the block reads. If there is none, it allocates a new state
  // with room for the pass's own tokens.
  [[nodiscard]] BlockState find_state(int64_t block, const ForwardContext& context,
                                      const KvCache& cache) const;
  // Returns a cache for a pass that has none, with only the states that later layers read. It is
  // empty if there are none.
  [[nodiscard]] KvCache make_shared_states(const ForwardContext& context) const;
  // Runs a layer, and keeps its blocks' activations in the tape.
  [[nodiscard]] Tensor record_layer(int64_t layer, Tensor residual, Tape& tape) const;
  void record_layers(std::span<Tape> tapes, bool recompute) const;
  // Reads a block's activations from the activation cache, and writes the tokens' state from them.
  [[nodiscard]] BlockActivations read_cached(int64_t block, const Tape& tape) const;
  void join_layer(int64_t layer, const ForwardContext& context) const;
  // Returns how many more tapes the busiest replica of the ep group has than this one.
  [[nodiscard]] int64_t count_missing(std::span<Tape> tapes) const {
    return parallel().max_over_ep(std::ssize(tapes)) - std::ssize(tapes);
  }
  // These give a tape the state that layers share, or its gradient, and take any per-layer inputs
  // out of `Tape::residual`.
  void start_forward(Tape& tape) const;
  void start_backward(Tape& tape) const;
  void forward_from_cache(Tape& tape) const;
  void backward_layer(int64_t layer, Tape& tape) const;

  Embedding embedding_;
  std::optional<PerLayerEmbedding> per_layer_embedding_;
  std::vector<ResidualBlock> blocks_;
  std::vector<Range> layers_;          // for each layer, its range of indices in `blocks_`
  std::vector<int64_t> state_owners_;  // for each block, the block whose state it reads
  StreamLayout stream_layout_;
};

}  // namespace rollmesh::model
