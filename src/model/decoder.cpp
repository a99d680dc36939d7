#include "model/decoder.h"

#include <utility>

namespace rollmesh::model {

Decoder::Decoder(spec::Model model, std::shared_ptr<const kernels::Kernels> kernels,
                 Storage storage, comm::Collectives replicas)
    : model_(std::move(model)),
      kernels_(std::move(kernels)),
      weights_(model_, *kernels_, storage, std::move(replicas)),
      embedding_(weights_.at(spec::Role::embedding).weight),
      positions_(weights_.at(spec::Role::positions).weight) {
  for (int64_t index = 0; index < model_.layers(); ++index) {
    layers_.emplace_back(model_, *kernels_, weights_, index);
  }
}

kernels::KeyValues Decoder::make_key_values(int64_t slots) const {
  const spec::Shape shape = {model_.kv_heads, slots, model_.head_size};
  const at::ScalarType dtype = embedding_.value.scalar_type();
  return {kernels_->empty(shape, dtype), kernels_->empty(shape, dtype)};
}

Cache Decoder::make_cache(int64_t slots) const {
  Cache cache;
  for (int64_t index = 0; index < model_.layers(); ++index) cache.push_back(make_key_values(slots));
  return cache;
}

SharedKeys Decoder::make_shared_keys(int64_t slots) const {
  const auto zeros = [&] {
    return kernels_->empty({slots, model_.kv_heads, model_.head_size}, at::kFloat).zero_();
  };
  SharedKeys shared = {.cache = make_cache(slots)};
  for (int64_t index = 0; index < model_.layers(); ++index)
    shared.grads.push_back({zeros(), zeros()});
  return shared;
}

Tensor Decoder::embed(const Pass& pass) const {
  const Tensor x = embedding_.value.index_select(0, pass.ids).to(at::kFloat);
  return model_.has_rope() ? x : x.add_(positions_.value.index_select(0, pass.positions));
}

Tensor Decoder::run_layer(std::size_t index, const Tensor& x, const Pass& pass, const Cache& cache,
                          Layer::Saved& saved) const {
  return layers_[index].forward(x, pass, cache.empty() ? make_key_values(x.size(0)) : cache[index],
                                saved);
}

Tensor Decoder::forward(const Packed& packed, const Cache& cache) const {
  const Pass pass(model_, *kernels_, packed);
  Tensor x = embed(pass);
  for (std::size_t index = 0; index < layers_.size(); ++index) {
    Layer::Saved unused;
    x = run_layer(index, x, pass, cache, unused);
  }
  return x;
}

Tape Decoder::record(const Packed& packed, bool recompute, const SharedKeys& shared) const {
  Tape tape = {.pass = Pass(model_, *kernels_, packed), .shared = shared, .recompute = recompute};
  tape.output = embed(tape.pass);
  for (std::size_t index = 0; index < layers_.size(); ++index) {
    Layer::Saved& saved = tape.layers.emplace_back();
    tape.output = run_layer(index, tape.output, tape.pass, shared.cache, saved);
    if (recompute) saved = {.input = saved.input};
  }
  return tape;
}

void Decoder::backward(Tape tape, Tensor grad, const AfterLayer& after_layer) const {
  const auto& [cache, shared_grads] = tape.shared;
  for (; !tape.layers.empty(); tape.layers.pop_back()) {
    const std::size_t index = tape.layers.size() - 1;
    Layer::Saved& saved = tape.layers.back();
    if (tape.recompute) std::ignore = run_layer(index, saved.input, tape.pass, cache, saved);
    grad = layers_[index].backward(grad, tape.pass, saved,
                                   cache.empty() ? nullptr : &shared_grads[index]);
    if (after_layer) after_layer(static_cast<int64_t>(index));
  }
  embedding_.grad.index_add_(0, tape.pass.ids, grad);
  if (!model_.has_rope()) positions_.grad.index_add_(0, tape.pass.positions, grad);
}

}  // namespace rollmesh::model
