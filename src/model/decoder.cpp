#include "model/decoder.h"

#include <tuple>
#include <utility>

namespace rollmesh::model {

Decoder::Decoder(const schema::ModelSpec& model, std::shared_ptr<const kernels::Kernels> kernels,
                 StorageOptions storage, ParallelContext team, std::shared_ptr<const Decoder> base)
    : model_(model),
      team_(std::move(team)),
      shard_(schema::find_shard(model, {.pp = team_.pp(), .tp = team_.tp.size()}, team_.stage,
                                team_.tp.rank())),
      part_(schema::narrow(model, shard_)),
      kernels_(std::move(kernels)),
      base_(std::move(base)),
      weights_(model, shard_, *kernels_, storage, team_),
      embedding_(this->base().at(schema::Role::embedding).weight),
      positions_(this->base().at(schema::Role::positions).weight),
      embedding_tokens_(model, shard_, *kernels_, weights_, schema::Role::embedding),
      head_tokens_(model, shard_, *kernels_, weights_,
                   model.tied ? schema::Role::embedding : schema::Role::head) {
  const schema::ReductionChunks leaves =
      schema::find_reduction_chunks(model, shard_, team_.matched_tp_sizes);
  for (int64_t index = 0; index < part_.layers(); ++index) {
    layers_.emplace_back(part_, *kernels_, this->base(), weights_, team_.tp, leaves, index);
  }
}

void Decoder::fetch(int64_t layer, int64_t next) const {
  if (base_) base_->weights_.fetch(layer, next);
  weights_.fetch(layer, next);
}

kernels::KeyValues Decoder::make_key_values(int64_t slots) const {
  const schema::Shape shape = {part_.kv_heads, slots, part_.head_size};
  const at::ScalarType dtype = weights_.storage().bfloat16 ? at::kBFloat16 : at::kFloat;
  return {kernels_->empty(shape, dtype), kernels_->empty(shape, dtype)};
}

KvCache Decoder::make_kv_cache(int64_t slots) const {
  KvCache cache;
  for (int64_t index = 0; index < part_.layers(); ++index) cache.push_back(make_key_values(slots));
  return cache;
}

PromptCache Decoder::make_prompt_cache(int64_t slots) const {
  const auto zeros = [&] {
    return kernels_->empty({slots, part_.kv_heads, part_.head_size}, at::kFloat).zero_();
  };
  PromptCache shared = {.cache = make_kv_cache(slots)};
  for (int64_t index = 0; index < part_.layers(); ++index)
    shared.grads.push_back({zeros(), zeros()});
  return shared;
}

ForwardContext Decoder::make_context(const PackedBatch& packed) const {
  if (weights_.version() == no_version) throw std::logic_error("its weights are not whole");
  return {part_, *kernels_, packed};
}

std::pair<Tensor, Tensor> Decoder::find_own_ids(const ForwardContext& pass) const {
  const Tensor ids = pass.ids - shard_.vocabulary.first;
  const Tensor rows = ids.ge(0).logical_and_(ids.lt(shard_.vocabulary.size)).nonzero().view(-1);
  return {rows, ids.index_select(0, rows)};
}

Tensor Decoder::embed(const ForwardContext& pass) const {
  const auto look_up = [](const kernels::Parameter& table, const Tensor& ids) {
    return table.value.index_select(0, ids).to(at::kFloat);
  };
  Tensor x;
  if (shard_.is_split) {
    const auto [rows, ids] = find_own_ids(pass);
    x = kernels_->empty({pass.ids.size(0), part_.hidden}, at::kFloat).zero_();
    x.index_copy_(0, rows, look_up(embedding_, ids));
  } else {
    x = look_up(embedding_, pass.ids);
  }
  embedding_tokens_.embed(pass.ids, x);
  for (const auto& [rows, layers, tokens] : pass.adapted)
    tokens->embed(pass.ids.narrow(0, rows.first, rows.size), x.narrow(0, rows.first, rows.size));
  if (positions_.value.defined()) x.add_(look_up(positions_, pass.positions));
  return team_.tp.all_reduce(std::move(x));
}

void Decoder::embed_backward(const ForwardContext& pass, const Tensor& grad) const {
  embedding_tokens_.embed_backward(pass.ids, grad);
  if (base_) return;
  if (shard_.is_split) {
    const auto [rows, ids] = find_own_ids(pass);
    embedding_.grad.index_add_(0, ids, grad.index_select(0, rows));
  } else {
    embedding_.grad.index_add_(0, pass.ids, grad);
  }
  if (positions_.grad.defined()) positions_.grad.index_add_(0, pass.positions, grad);
}

Tensor Decoder::run_layer(int64_t index, const Tensor& x, const ForwardContext& pass,
                          const KvCache& cache, Layer::Saved& saved) const {
  return layers_[index].forward(x, pass, cache.empty() ? make_key_values(x.size(0)) : cache[index],
                                saved);
}

Tensor Decoder::forward(const ForwardContext& pass, Tensor stream, const KvCache& cache,
                        const ActivationCache* memo) const {
  for (int64_t index = 0; index < part_.layers(); ++index) {
    fetch(index, index + 1);
    Layer::Saved saved;
    stream = run_layer(index, stream, pass, cache, saved);
    if (memo != nullptr) memo->write(index, saved);
  }
  if (memo != nullptr) memo->write_output(stream);
  return stream;
}

Decoder::Forward Decoder::make_forward(const KvCache& cache, const ActivationCache* memo) const {
  Forward plain = [this, &cache, memo](const ForwardContext& pass, Tensor stream) {
    return forward(pass, std::move(stream), cache, memo);
  };
  // A recording repeats the device's work alone, and no talk with other workers.
  if (memo != nullptr || shard_.is_split || weights_.storage().shard_weights || cache.empty())
    return plain;
  const auto from_rows = [plain](std::span<const kernels::Segment> segments,
                                 const std::vector<Tensor>& rows) {
    ForwardContext pass;
    pass.segments.assign(segments.begin(), segments.end());
    std::tie(pass.slots, pass.cos, pass.sin) = std::tie(rows[1], rows[2], rows[3]);
    return plain(pass, rows[0]);
  };
  return [plain, replayed = kernels_->with_graph_capture(from_rows, cache.front(), part_.windows)](
             const ForwardContext& pass, Tensor stream) {
    if (!pass.adapted.empty()) return plain(pass, std::move(stream));
    return replayed(pass.segments, {std::move(stream), pass.slots, pass.cos, pass.sin});
  };
}

void Decoder::place(int64_t index, const Tape& tape, Layer::Saved& saved) const {
  const KvCache& cache = tape.prompt_cache.cache;
  layers_[index].place(
      tape.context, cache.empty() ? make_key_values(tape.residual.size(0)) : cache[index], saved);
}

void Decoder::recall(Tape& tape) const {
  const ActivationCache::Lookup& recall = *tape.cached;
  tape.layers.resize(part_.layers());
  if (recall.rest.ids.empty()) {
    // The backward pass reads each layer as it gets there. Only other passes need the keys sooner.
    for (int64_t index = 0; index < std::ssize(tape.prompt_cache.cache); ++index) {
      Layer::Saved keys = {.projected = recall.memo->read_projected(index, recall)};
      place(index, tape, keys);
    }
    tape.residual = recall.memo->read_output(recall);
    return;
  }
  const ForwardContext rest = make_context(recall.rest);
  Tensor stream = tape.residual.index_select(0, recall.rest_rows);
  for (int64_t index = 0; index < part_.layers(); ++index) {
    Layer::Saved& saved = tape.layers[index] = recall.memo->read(index, recall);
    place(index, tape, saved);
    // Its keys replace those that were placed for it.
    Layer::Saved fresh;
    stream = layers_[index].forward(stream, rest, saved.kv, fresh);
    ActivationCache::complete(saved, fresh, recall);
  }
  tape.residual = recall.memo->read_output(recall).index_copy_(0, recall.rest_rows, stream);
}

void Decoder::forward_for_backward(std::span<Tape> tapes, bool recompute) const {
  // A later tape reads an earlier one's keys, and is known only if that is.
  for (; !tapes.empty() && tapes.front().cached; tapes = tapes.subspan(1)) recall(tapes.front());
  for (int64_t index = 0; index < part_.layers(); ++index) {
    fetch(index, index + 1);
    for (Tape& tape : tapes) {
      Layer::Saved& saved = tape.layers.emplace_back();
      tape.residual = run_layer(index, tape.residual, tape.context, tape.prompt_cache.cache, saved);
      if (recompute) saved = {.input = saved.input};
      if (!part_.head_norms) saved.projected.reset();
    }
  }
}

void Decoder::backward(std::span<Tape> tapes, const AfterLayer& after_layer) const {
  for (int64_t index = part_.layers() - 1; index >= 0; --index) {
    fetch(index, index - 1);
    for (Tape& tape : tapes) {
      auto& [pass, shared, grad, layers, known] = tape;
      Layer::Saved& saved = layers.back();
      if (known && !saved.input.defined()) {
        saved = known->memo->read(index, *known);
        place(index, tape, saved);
      } else if (!saved.middle.defined()) {
        std::ignore = run_layer(index, saved.input, pass, shared.cache, saved);
      }
      grad = layers_[index].backward(grad, pass, saved,
                                     shared.cache.empty() ? nullptr : &shared.grads[index]);
      layers.pop_back();
    }
    if (after_layer) after_layer(index);
  }
}

}  // namespace rollmesh::model
