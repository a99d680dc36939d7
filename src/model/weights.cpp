#include "model/weights.h"

#include "kernels/rounding.h"

namespace rollmesh::model {
namespace {

Tensor part_of(const Tensor& flat, Range range) {
  return flat.defined() ? flat.narrow(0, range.first, range.size) : flat;
}

at::ScalarType dtype_of(const StorageOptions& storage, const schema::FlatBuffer& block) {
  return storage.bfloat16 && block.holds_matrices ? at::kBFloat16 : at::kFloat;
}

bool lends_grad(const StorageOptions& storage, const schema::FlatBuffer& block) {
  return storage.shard_gradients && block.layer != schema::no_layer;
}

}  // namespace

Tensor view_slice(const std::vector<Tensor>& tensors, const schema::ParamSlice& patch) {
  const auto [rows, columns] = patch.rect;
  const Range span = {patch.offset, ((rows.size - 1) * patch.stride) + columns.size};
  return part_of(tensors.at(patch.tensor), span)
      .as_strided({rows.size, columns.size}, {patch.stride, 1});
}

Weights::Weights(const schema::ModelSpec& model, const schema::Shard& shard,
                 const kernels::Kernels& kernels, StorageOptions storage,
                 const ParallelContext& team)
    : kernels_(kernels),
      team_(team),
      layers_(shard.layers.size),
      partition_(model, shard, team.dp.size()),
      storage_(storage) {
  // Only the optimiser reads the padding.
  const auto allocate = [&](int64_t size, at::ScalarType dtype = at::kFloat) {
    const Tensor tensor = kernels.empty({size}, dtype);
    return storage.trainable ? tensor.zero_() : tensor;
  };
  for (const schema::FlatBuffer& block : partition_.buffers()) {
    kernels::Parameter whole;
    const at::ScalarType dtype = dtype_of(storage, block);
    const bool borrows_value = is_gathered(block.layer) && block.layer >= 2;
    const bool borrows_grad = lends_grad(storage, block) && block.layer >= 2;
    whole.value = borrows_value ? blocks_[block.layer - 2].value : allocate(block.size, dtype);
    if (storage.trainable)
      whole.grad = borrows_grad ? blocks_[block.layer - 2].grad : allocate(block.size);
    blocks_.push_back(whole);
  }
  for (const schema::BufferRange& bucket : partition_.buckets()) {
    const schema::FlatBuffer& block = partition_.buffers()[bucket.buffer];
    const kernels::Parameter& whole = blocks_[bucket.buffer];
    const Range slice = partition_.slice(bucket, team.dp.rank());
    kernels::Parameter own = {.value = is_gathered(block.layer)
                                           ? allocate(slice.size, whole.value.scalar_type())
                                           : part_of(whole.value, slice)};
    if (storage.trainable) {
      own.master = own.value.scalar_type() == at::kFloat ? own.value : allocate(slice.size);
      own.grad = lends_grad(storage, block) ? allocate(slice.size) : part_of(whole.grad, slice);
    }
    buckets_.push_back({block.layer, part_of(whole.value, bucket.values),
                        part_of(whole.grad, bucket.values), own});
  }
}

kernels::WeightAndBias Weights::at(schema::Role role, int64_t layer) const {
  return {find(role, layer, schema::Form::weight), find(role, layer, schema::Form::bias)};
}

kernels::Parameter Weights::find(schema::Role role, int64_t layer, schema::Form form) const {
  kernels::Parameter parameter;
  if (const std::optional<schema::LocalParam> local = partition_.find(role, layer, form)) {
    const auto& [place, shape] = *local;
    const kernels::Parameter& whole = blocks_[place.buffer];
    parameter.value = part_of(whole.value, place.values).view(shape);
    if (storage_.trainable) parameter.grad = part_of(whole.grad, place.values).view(shape);
  }
  return parameter;
}

std::vector<Tensor> Weights::resident() const {
  std::vector<Tensor> tensors;
  if (storage_.shard_weights) {
    for (const Bucket& bucket : buckets_) tensors.push_back(bucket.own.value);
  } else {
    for (const kernels::Parameter& block : blocks_) tensors.push_back(block.value);
  }
  return tensors;
}

std::vector<Tensor> Weights::owned() const {
  std::vector<Tensor> slices;
  for (const Bucket& bucket : buckets_) {
    slices.push_back(storage_.trainable ? bucket.own.master : bucket.own.value);
  }
  return slices;
}

std::vector<Tensor> Weights::distinct_grads() const {
  std::vector<Tensor> slices;
  for (const Bucket& bucket : buckets_) slices.push_back(bucket.own.grad);
  if (std::ranges::none_of(partition_.whole(), &schema::ParamSlice::is_copy)) return slices;
  std::vector<Tensor> distinct;
  for (const schema::ParamSlice& patch : partition_.owned(team_.dp.rank())) {
    if (!patch.is_copy) distinct.push_back(view_slice(slices, patch));
  }
  return distinct;
}

void Weights::send_for(int64_t layer) const {
  GatherBuffer& turn = turns_.at(layer % 2);
  if (std::exchange(turn.layer, layer) == layer) return;
  for (const Bucket& bucket : buckets_) {
    if (bucket.layer != layer) continue;
    bucket.values.view({team_.dp.size(), -1})[team_.dp.rank()].copy_(bucket.own.value);
    turn.arrivals.push_back(team_.dp.all_gather(bucket.values));
  }
}

void Weights::fetch(int64_t layer, int64_t next) const {
  if (!is_gathered(layer)) return;
  send_for(layer);
  if (next >= 0 && next < layers_) send_for(next);
  for (const auto& arrive : std::exchange(turns_.at(layer % 2).arrivals, {})) arrive();
}

void Weights::sum_shared_grads(int64_t layer) const {
  const int64_t block = layer == schema::no_layer ? std::ssize(blocks_) - 1 : layer;
  if (partition_.buffers()[block].shared.empty()) return;
  const std::vector<schema::ReplicatedRange>& shared = partition_.buffers()[block].shared;
  const Tensor& grads = blocks_[block].grad;
  Tensor sum = kernels_.empty({partition_.buffers()[block].sum_size}, at::kFloat).zero_();
  for (const auto& [in_block, in_sum] : shared)
    part_of(sum, in_sum).copy_(part_of(grads, in_block));
  sum = team_.tp.all_reduce(std::move(sum));
  for (const auto& [in_block, in_sum] : shared)
    part_of(grads, in_block).copy_(part_of(sum, in_sum));
}

void Weights::update(const std::function<void(std::size_t bucket)>& change) {
  const int64_t version = std::exchange(version_, no_version);
  turns_ = {};
  // A bucket travels while the next one changes.
  comm::ProcessGroup::Wait previous = [] {};
  for (std::size_t index = 0; index < buckets_.size(); ++index) {
    change(index);
    if (is_gathered(buckets_[index].layer)) continue;
    std::exchange(previous, team_.dp.all_gather(buckets_[index].values))();
  }
  previous();
  version_ = version + 1;
}

void Weights::finish_loading(int64_t version) {
  update([&](std::size_t bucket) {
    const kernels::Parameter& own = buckets_[bucket].own;
    if (own.master.defined()) kernels::copy_weights(own.value, own.master);
  });
  version_ = version;
}

}  // namespace rollmesh::model
