#include "model/decoder.h"

#include <utility>

namespace rollmesh::model {

Decoder::Decoder(spec::Model model, std::shared_ptr<const kernels::Kernels> kernels,
                 const Source& source, Storage storage)
    : model_(std::move(model)),
      kernels_(std::move(kernels)),
      weights_(model_, *kernels_, source, storage),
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

Tensor Decoder::embed(const Pass& pass) const {
  const Tensor x = embedding_.value.index_select(0, pass.ids).to(at::kFloat);
  return model_.has_rope() ? x : x.add_(positions_.value.index_select(0, pass.positions));
}

Tensor Decoder::extend(const Packed& packed, const Cache& cache) const {
  const Pass pass(model_, *kernels_, packed);
  Tensor x = embed(pass);
  for (std::size_t index = 0; index < layers_.size(); ++index) {
    Layer::Saved unused;
    x = layers_[index].forward(x, pass, cache[index], unused);
  }
  return x;
}

Tensor Decoder::forward(const Packed& packed) const {
  // Nothing reads a layer's keys after it, so all layers share one pair of tensors.
  return extend(packed, Cache(layers_.size(), make_key_values(std::ssize(packed.ids))));
}

Tape Decoder::record(const Packed& packed, bool recompute) const {
  Tape tape = {Pass(model_, *kernels_, packed), recompute, {}, {}};
  tape.output = embed(tape.pass);
  for (const Layer& layer : layers_) {
    Layer::Saved saved;
    tape.output =
        layer.forward(tape.output, tape.pass, make_key_values(std::ssize(packed.ids)), saved);
    if (recompute) {
      tape.layers.emplace_back().input = saved.input;
    } else {
      tape.layers.push_back(std::move(saved));
    }
  }
  return tape;
}

void Decoder::backward(Tape tape, Tensor grad) const {
  for (; !tape.layers.empty(); tape.layers.pop_back()) {
    const Layer& layer = layers_[tape.layers.size() - 1];
    Layer::Saved& saved = tape.layers.back();
    if (tape.recompute) {
      std::ignore = layer.forward(saved.input, tape.pass, make_key_values(grad.size(0)), saved);
    }
    grad = layer.backward(grad, tape.pass, saved);
  }
  embedding_.grad.index_add_(0, tape.pass.ids, grad);
  if (!model_.has_rope()) positions_.grad.index_add_(0, tape.pass.positions, grad);
}

}  // namespace rollmesh::model
