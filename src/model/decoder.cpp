#include "model/decoder.h"

#include <ranges>
#include <utility>

#include "model/decode_graphs.h"

namespace rollmesh::model {
namespace {

auto indices_of(Range range) { return std::views::iota(range.first, range.end()); }

}  // namespace

Decoder::Decoder(const schema::ModelSpec& spec, std::shared_ptr<const kernels::Kernels> kernels,
                 StorageOptions storage, ParallelContext parallel,
                 std::shared_ptr<const Model> base)
    : Model(spec, std::move(kernels), storage, std::move(parallel), std::move(base)),
      embedding_(spec, module_context()),
      stream_layout_(spec, shard()) {
  if (const auto& inputs = spec.architecture->per_layer_inputs)
    per_layer_embedding_.emplace(*inputs, module_context());
  for (const int64_t layer : indices_of(shard().layers)) {
    const std::vector<schema::BlockSpec>& blocks = this->spec().layers()[layer].blocks;
    layers_.push_back({std::ssize(blocks_), std::ssize(blocks)});
    for (const schema::BlockSpec& block : blocks) {
      const std::optional<int64_t> source = block.state_source();
      state_owners_.push_back(source ? layers_.at(*source - shard().layers.first).first
                                     : std::ssize(blocks_));
      blocks_.emplace_back(block, module_context(), make_block(block.kind, module_context()));
    }
  }
}

Tensor Decoder::embed(const ForwardContext& context) const {
  const Tensor embedded = embedding_.forward(context);
  return per_layer_embedding_ ? per_layer_embedding_->forward(context.ids, embedded) : embedded;
}

void Decoder::embed_backward(const ForwardContext& context, const Tensor& grad) const {
  embedding_.backward(
      context, per_layer_embedding_
                   ? per_layer_embedding_->backward(grad, context.ids, embedding_.forward(context))
                   : grad);
}

BlockState Decoder::find_state(int64_t block, const ForwardContext& context,
                               const KvCache& cache) const {
  if (!cache.empty() && !cache[state_owners_[block]].empty()) return cache[state_owners_[block]];
  const int64_t tokens = std::max(context.slots.size(0), context.kv_exchange.count_tokens());
  return make_state(block, tokens, context.states.slots);
}

KvCache Decoder::make_shared_states(const ForwardContext& context) const {
  KvCache cache;
  for (int64_t block = 0; block < std::ssize(blocks_); ++block) {
    const int64_t owner = state_owners_[block];
    if (owner == block) continue;
    cache.resize(blocks_.size());
    cache[owner] = find_state(owner, context, cache);
  }
  return cache;
}

Tensor Decoder::run_blocks(const ForwardContext& context, const Tensor& input, const KvCache& cache,
                           const AfterBlock& after_block) const {
  kernels::NormedResidual stream = {stream_layout_.residual(input)};
  for (int64_t layer = 0; layer < std::ssize(layers_); ++layer) {
    gather_layer(layer, layer + 1);
    for (const int64_t block : indices_of(layers_[layer])) {
      BlockActivations own = {.state = find_state(block, context, cache),
                              .layer_input = stream_layout_.layer_input(input, layer)};
      const ResidualBlock* next = block + 1 < std::ssize(blocks_) ? &blocks_[block + 1] : nullptr;
      stream = blocks_[block].forward(stream, context, own, next);
      after_block(block, own);
    }
    stream = context.images.add_after_layer(shard().layers.first + layer, std::move(stream));
  }
  return stream.residual;
}

Tensor Decoder::forward(const ForwardContext& context, Tensor residual, const KvCache& cache,
                        const ActivationCache* activations) const {
  const Tensor input = std::exchange(residual, {});
  const KvCache shared = cache.empty() ? make_shared_states(context) : KvCache();
  kernels().with_thread_team([&] {
    residual = run_blocks(context, input, cache.empty() ? shared : cache,
                          [&](int64_t block, const BlockActivations& own) {
                            if (activations != nullptr) activations->write(block, own);
                          });
    if (activations != nullptr) activations->write_output(residual);
  });
  return stream_layout_.pass_on(residual, input);
}

Model::CachedForward Decoder::bind_cache(const KvCache& cache, const ActivationCache* activations,
                                         std::span<const Adapter* const> adapters) const {
  // The rows of the activation cache differ from pass to pass, so a graph does not write them. It
  // returns the activations, and one launch after it stores them all.
  const auto graphs = std::make_shared<DecodeGraphs>(
      kernels(),
      [this, &cache, activations](const ForwardContext& context, const Tensor& residual) {
        std::vector<Tensor> outputs;
        const Tensor output =
            run_blocks(context, residual, cache, [&](int64_t, const BlockActivations& own) {
              if (activations != nullptr)
                std::ranges::copy(own.tensors, std::back_inserter(outputs));
            });
        outputs.push_back(output);
        return outputs;
      },
      adapters);
  return [this, &cache, activations, graphs](const ForwardContext& context, Tensor residual) {
    // The host decides which buffer a sharded layer is gathered into, so a graph cannot replay
    // that. NCCL needs all ranks of a collective to capture it together and to replay the same
    // capture, which the replicas of an ep group would not do, since their batches differ.
    if (!DecodeGraphs::can_run(context) || weights().storage().shard_weights || shard().ep.size > 1)
      return forward(context, std::move(residual), cache, activations);
    const std::vector<Tensor> outputs = graphs->run(context, residual);
    if (activations != nullptr) activations->write_pass(outputs);
    return stream_layout_.pass_on(outputs.back().narrow(0, 0, residual.size(0)).clone(), residual);
  };
}

void Decoder::join_layer(int64_t layer, const ForwardContext& context) const {
  for (const int64_t block : indices_of(layers_[layer])) blocks_[block].join_forward(context);
}

void Decoder::join_forward(const ForwardContext& context) const {
  for (int64_t layer = 0; layer < std::ssize(layers_); ++layer) {
    gather_layer(layer, layer + 1);
    join_layer(layer, context);
  }
}

Tensor Decoder::record_layer(int64_t layer, Tensor residual, Tape& tape) const {
  for (const int64_t block : indices_of(layers_[layer])) {
    BlockActivations& own = tape.blocks[block];
    own.state = find_state(block, tape.context, tape.prompt_cache.state);
    own.layer_input = stream_layout_.layer_input(tape.stream, layer);
    residual = blocks_[block].forward(residual, tape.context, own);
    blocks_[block].drop_unsaved(own);
  }
  return tape.context.images.add_after_layer(shard().layers.first + layer, {residual}).residual;
}

BlockActivations Decoder::read_cached(int64_t block, const Tape& tape) const {
  BlockActivations own = {tape.cached->cache->read(block, *tape.cached),
                          find_state(block, tape.context, tape.prompt_cache.state)};
  blocks_[block].restore(tape.context, own);
  return own;
}

void Decoder::forward_from_cache(Tape& tape) const {
  const ActivationCache::Lookup& lookup = *tape.cached;
  if (lookup.missing.ids.empty()) {
    // Every token is cached, so the backward pass can read each block's activations when it gets
    // there. Only the state that other passes continue from must be restored now.
    const KvCache& shared = tape.prompt_cache.state;
    for (int64_t block = 0; block < std::ssize(shared); ++block) {
      if (!shared[block].empty()) std::ignore = read_cached(block, tape);
    }
    tape.residual = lookup.cache->read_output(lookup);
    return;
  }
  ForwardContext missing = make_context(lookup.missing);
  missing.states = {};  // see `BlockActivations::whole_batch`
  Tensor residual = tape.residual.index_select(0, lookup.missing_rows);
  const Tensor stream =
      tape.stream.defined() ? tape.stream.index_select(0, lookup.missing_rows) : Tensor();
  for (int64_t block = 0, layer = 0; block < std::ssize(blocks_); ++block) {
    // The missing tokens get placeholders at first, and their forward pass overwrites those.
    const BlockActivations& all = tape.blocks[block] = read_cached(block, tape);
    const PartlyCachedBatch whole = {tape.context, all.tensors, lookup.missing_rows};
    BlockActivations fresh = {.state = all.state, .whole_batch = &whole};
    fresh.layer_input = stream_layout_.layer_input(stream, layer);
    residual = blocks_[block].forward(residual, missing, fresh);
    for (std::size_t index = 0; index < all.tensors.size(); ++index) {
      if (const Tensor& tensor = all.tensors[index]; tensor.defined())
        tensor.index_copy_(0, lookup.missing_rows, fresh.tensors[index].to(tensor.scalar_type()));
    }
    if (block + 1 < layers_[layer].end()) continue;
    residual = missing.images.add_after_layer(shard().layers.first + layer++, {residual}).residual;
  }
  tape.residual = lookup.cache->read_output(lookup).index_copy_(0, lookup.missing_rows, residual);
}

void Decoder::start_forward(Tape& tape) const {
  tape.blocks.resize(blocks_.size());
  if (tape.prompt_cache.state.empty()) tape.prompt_cache.state = make_shared_states(tape.context);
  if (!stream_layout_.has_layer_inputs()) return;
  tape.stream = tape.residual;
  tape.residual = stream_layout_.residual(tape.stream);
}

void Decoder::start_backward(Tape& tape) const {
  PromptCache& cache = tape.prompt_cache;
  if (cache.grads.empty()) cache.grads = make_state_grads(cache.state);
  if (!stream_layout_.has_layer_inputs()) return;
  tape.stream_grad = stream_layout_.widen_grad(tape.residual);
  tape.residual = stream_layout_.residual(tape.residual);
}

void Decoder::forward_for_backward(std::span<Tape> tapes, bool recompute) const {
  kernels().with_thread_team([&] { record_layers(tapes, recompute); });
}

void Decoder::record_layers(std::span<Tape> tapes, bool recompute) const {
  const int64_t missing = count_missing(tapes);
  const std::span<Tape> all = tapes;
  for (Tape& tape : all) start_forward(tape);
  // The tapes with cached tokens come first: a later tape continues an earlier one, so it can have
  // cached tokens only if the earlier one has.
  for (; !tapes.empty() && tapes.front().cached; tapes = tapes.subspan(1))
    forward_from_cache(tapes.front());
  for (int64_t layer = 0; layer < std::ssize(layers_); ++layer) {
    gather_layer(layer, layer + 1);
    for (Tape& tape : tapes) {
      if (recompute) tape.layer_inputs.emplace_back(kernels(), tape.residual, tape.offloads_inputs);
      tape.residual = record_layer(layer, tape.residual, tape);
      if (!recompute) continue;
      tape.layer_inputs.back().release();
      std::fill_n(tape.blocks.begin() + layers_[layer].first, layers_[layer].size,
                  BlockActivations());
    }
    for (int64_t pass = 0; pass < missing; ++pass) join_layer(layer, {});
  }
  for (Tape& tape : all) {
    tape.residual = stream_layout_.pass_on(tape.residual, tape.stream);
    if (tape.layer_inputs.empty()) tape.stream.reset();
  }
}

void Decoder::backward_layer(int64_t layer, Tape& tape) const {
  if (!tape.layer_inputs.empty()) {
    Tensor input = tape.layer_inputs[layer].take();
    if (layer > 0) tape.layer_inputs[layer - 1].prefetch();
    std::ignore = record_layer(layer, std::move(input), tape);
  }
  const std::vector<BlockState>& state_grads = tape.prompt_cache.grads;
  for (const int64_t block : indices_of(layers_[layer]) | std::views::reverse) {
    BlockActivations own = std::move(tape.blocks[block]);
    if (own.tensors.empty()) own = read_cached(block, tape);
    own.layer_input = stream_layout_.layer_input(tape.stream_grad, layer);
    tape.residual = blocks_[block].backward(
        tape.residual, tape.context, own,
        state_grads.empty() ? BlockState() : state_grads[state_owners_[block]]);
  }
}

void Decoder::backward(std::span<Tape> tapes, const AfterLayer& after_layer) const {
  const int64_t missing = count_missing(tapes);
  const bool recomputes =
      parallel().max_over_ep(tapes.empty() ? 0 : std::ssize(tapes.front().layer_inputs)) > 0;
  for (Tape& tape : tapes) start_backward(tape);
  kernels().with_thread_team([&] {
    for (int64_t layer = std::ssize(layers_) - 1; layer >= 0; --layer) {
      gather_layer(layer, layer - 1);
      for (Tape& tape : tapes) backward_layer(layer, tape);
      for (int64_t pass = 0; pass < missing; ++pass) {
        if (recomputes) join_layer(layer, {});
        for (const int64_t block : indices_of(layers_[layer]) | std::views::reverse)
          blocks_[block].join_backward();
      }
      if (after_layer) after_layer(layer);
    }
  });
  for (Tape& tape : tapes) {
    if (!tape.stream_grad.defined()) continue;
    tape.stream_grad.narrow(1, 0, spec().hidden()).copy_(tape.residual);
    tape.residual = std::move(tape.stream_grad);
  }
}

}  // namespace rollmesh::model
